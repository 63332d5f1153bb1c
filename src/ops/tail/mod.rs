//! `outfall tail`: shows a connector's committed records as a consumer sees them. The console and `outfall trace` use it too.
//!
//! - `command`: the arguments and the output.
//! - `topics`: finds the connector's own partitions.
//! - `look_back`: decides how far back to read in each.
//! - `matching`: compares a key or an id with what the operator has typed.
//! - `decoder`: turns encoded keys and values into JSON.

pub mod command;
mod decoder;
mod look_back;
pub mod matching;
mod topics;

use std::collections::HashSet;
use std::fmt;
use std::time::{Duration, Instant};

use decoder::ValueDecoder;
use outfall_core::capture::header;
use outfall_core::fault::Fault;
use outfall_core::text::counted;
use topics::TopicFinder;

use crate::config::Connector;
use crate::kafka::{Consumer, Isolation, Range, Record, Scan};
use crate::support::progress::Progress;

const POLL_TIMEOUT: Duration = Duration::from_millis(50);
/// How soon a new topic or partition is noticed.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub struct Request {
    pub key: Option<String>,
    pub id: Option<String>,
    pub topic: Option<String>,
    pub routing_key: Option<String>,
    pub start: Start,
    /// The key that the wanted records probably have. [`Start::LookBack`] reads further in its partitions.
    pub likely_key: Option<Vec<u8>>,
    /// Stop after the records that existed at the start.
    pub until_end: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub enum Start {
    #[default]
    End,
    /// About this many offsets before the end, summed over all partitions.
    LookBack(u64),
    /// The first record whose timestamp is this or later, in Unix milliseconds.
    Since(i64),
    Beginning,
}

/// What a tail tells its caller.
pub enum Update<'a> {
    /// A record that matches. An encoded value has been replaced with its JSON, and comes with its schema's id.
    Record(&'a Record, Option<u32>),
    /// The records that existed at the start have been read.
    CaughtUp(Reach),
    /// This comes every few seconds while the tail follows the topics. It has a fault if Kafka does not answer.
    Health(Option<Fault>),
    /// The registry has failed, so encoded values stay as they are for a while.
    Undecoded(Fault),
}

/// How much of the topics a tail has looked at.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reach {
    offsets: u64,
    /// Whether that is all that the topics hold.
    pub is_whole: bool,
    /// No record with a later timestamp than this was left out, provided that timestamps rise within a partition.
    back_to_ms: Option<i64>,
}

impl fmt::Display for Reach {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_whole {
            return f.write_str("Looked at every record that Kafka still has.");
        }
        write!(f, "Looked at the newest {}", counted(self.offsets, "offset"))?;
        match self.back_to_ms.and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok()) {
            Some(time) => write!(f, ", which go back to {time:.0}."),
            None => f.write_str("."),
        }
    }
}

/// Calls `notify` with each update, until it returns `false`.
pub async fn tail(
    connector: &Connector,
    request: &Request,
    notify: impl FnMut(Update<'_>) -> bool,
) -> Result<(), Fault> {
    let finder = TopicFinder::new(connector, request.topic.as_deref());
    let mut tail = Tail { connector, request, finder, decoder: ValueDecoder::new(connector)?, notify };
    let client = connect(connector).await?;
    let existing = tail.finder.find_new(&client).await?;
    let left_out = &mut tail.finder.left_out;
    if !left_out.is_empty() {
        // The connector's first commit to a topic can fall between the reading of its checkpoint and now.
        skip_to_start(request, &client, left_out).await?;
        let topics =
            counted(left_out.iter().filter(|range| range.partition == 0).count() as u64, "matching topic");
        tracing::info!("leaving out {topics} to which this connector has never published");
    }
    if tail.read_existing(&client, &existing).await? && !request.until_end {
        tail.follow(client, existing.into_iter().map(|range| Range { start: range.end, ..range }).collect())
            .await?;
    }
    Ok(())
}

/// Moves the start of each range to where the request wants to begin.
async fn skip_to_start(request: &Request, client: &Consumer, ranges: &mut [Range]) -> Result<(), Fault> {
    match request.start {
        Start::End => ranges.iter_mut().for_each(|range| range.start = range.end),
        Start::LookBack(offsets) => {
            let key = request.likely_key.as_deref().or(request.key.as_deref().map(str::as_bytes));
            look_back::shorten(ranges, offsets, key);
        }
        Start::Since(time_ms) => client.skip_before(ranges, time_ms).await?,
        Start::Beginning => {}
    }
    Ok(())
}

struct Tail<'a, F> {
    connector: &'a Connector,
    request: &'a Request,
    finder: TopicFinder<'a>,
    decoder: ValueDecoder,
    notify: F,
}

impl<F: FnMut(Update<'_>) -> bool> Tail<'_, F> {
    /// Returns whether to continue.
    async fn read_existing(&mut self, client: &Consumer, existing: &[Range]) -> Result<bool, Fault> {
        if matches!(self.request.start, Start::End) {
            return Ok(true);
        }
        let mut ranges = existing.to_vec();
        skip_to_start(self.request, client, &mut ranges).await?;
        let shortened = ranges.iter().zip(existing).filter(|(range, whole)| range.start > whole.start);
        let mut unseen: HashSet<_> =
            shortened.map(|(range, _)| (range.topic.clone(), range.partition)).collect();
        let mut reach =
            Reach { offsets: Range::total_size(&ranges), is_whole: unseen.is_empty(), back_to_ms: None };
        // A spinner would get between the records that are printed.
        let mut progress =
            self.request.id.as_ref().map(|_| Progress::new("read", "record").up_to(reach.offsets));
        let mut scan = connect(self.connector).await?.scan(ranges).await?;
        while let Some(record) = scan.next().await? {
            if !unseen.is_empty() && unseen.remove(&(record.topic.clone(), record.partition)) {
                reach.back_to_ms = reach.back_to_ms.max(record.timestamp_ms);
            }
            progress.iter_mut().for_each(Progress::increment);
            if !self.handle(record) {
                return Ok(false);
            }
        }
        Ok((self.notify)(Update::CaughtUp(reach)))
    }

    async fn follow(&mut self, mut client: Consumer, mut new_ranges: Vec<Range>) -> Result<(), Fault> {
        let mut scan = connect(self.connector).await?.scan(Vec::new()).await?;
        tracing::info!("following {}", counted(self.finder.partition_counts.len() as u64, "topic"));
        loop {
            scan.add(new_ranges.drain(..).map(|range| Range { end: i64::MAX, ..range }).collect()).await?;
            let discovered_at = Instant::now();
            while discovered_at.elapsed() < DISCOVERY_INTERVAL {
                if let Some(record) = scan.poll(POLL_TIMEOUT).await?
                    && !self.handle(record)
                {
                    return Ok(());
                }
            }
            let found = self.finder.find_new(&client).await;
            (self.notify)(Update::Health(
                found.clone().err().map(|fault| self.connector.complete_fix(fault)),
            ));
            match found {
                Ok(ranges) => new_ranges = ranges,
                // The credentials may have been rotated, and only a new client reads them again.
                Err(_) => {
                    if let Ok(clients) = reconnect(self.connector, &scan).await {
                        (client, scan) = clients;
                    }
                }
            }
        }
    }

    /// Returns whether to continue.
    fn handle(&mut self, mut record: Record) -> bool {
        if self.finder.is_from_another_connector(&record) {
            return true;
        }
        if self.connector.derived_schemas.is_some() {
            self.decoder.decode_key(&mut record);
        }
        let Request { key, id, routing_key, .. } = self.request;
        let has =
            |wanted: &Option<String>, found| wanted.as_deref().is_none_or(|it| matching::is_same(it, found));
        let matches = has(key, record.key.as_deref())
            && has(id, record.header(header::ID))
            && has(routing_key, record.header(&self.connector.routing.header));
        let schema_id = if matches { self.decoder.decode(&mut record) } else { None };
        if let Some(fault) = self.decoder.failure.take() {
            (self.notify)(Update::Undecoded(fault));
        }
        !matches || (self.notify)(Update::Record(&record, schema_id))
    }
}

async fn connect(connector: &Connector) -> Result<Consumer, Fault> {
    Consumer::connect(&connector.kafka, Isolation::Committed).await
}

/// Returns a new metadata client, and a new scan that continues where `scan` is.
async fn reconnect(connector: &Connector, scan: &Scan) -> Result<(Consumer, Scan), Fault> {
    let metadata_client = connect(connector).await?;
    let scan = connect(connector).await?.scan(scan.remaining()).await?;
    Ok((metadata_client, scan))
}
