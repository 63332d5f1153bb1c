//! Tests of the fold, on records that are built by hand.
