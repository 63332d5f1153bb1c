//! Takes apart the `SELECT` statements with which Debezium's options and signals choose the rows of a snapshot.

use std::sync::LazyLock;

use fancy_regex::Regex;

/// Its groups are the table, the condition and the order.
static QUERY: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r#"(?is)^\s*select\s+\*\s+from\s+([\w."]+)(?:\s+where\b\s*(.+?))?(?:\s+order\s+by\s+([\w.",\s]+))?\s*;?\s*$"#;
    Regex::new(pattern).expect("the pattern is valid")
});

/// Returns what follows `ORDER BY` in a query that [`table_and_condition`] accepts.
pub fn order_by(query: &str) -> Option<&str> {
    Some(QUERY.captures(query).ok()??.get(3)?.as_str())
}

/// Returns the table and the condition of a query such as `SELECT * FROM t WHERE a > 1 ORDER BY a`. Returns `None` if the
/// query does more than choose whole rows of one table.
pub fn table_and_condition(query: &str) -> Option<(&str, Option<&str>)> {
    static LIMIT: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)\b(limit|offset|fetch\s+first)\s+\d+[\w\s]*;?\s*$").expect("the pattern is valid")
    });
    let found =
        QUERY.captures(query).ok()?.filter(|_| LIMIT.is_match(query).is_ok_and(|has_limit| !has_limit))?;
    Some((found.get(1)?.as_str(), found.get(2).map(|condition| condition.as_str())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_query_for_whole_rows_of_one_table_has_a_condition() {
        for (query, expected) in [
            ("SELECT * FROM public.t", Some(("public.t", None))),
            ("select *\nfrom \"T\" where a > 1 order by a DESC, b;", Some(("\"T\"", Some("a > 1")))),
            ("SELECT * FROM t WHERE (a = 'order by')", Some(("t", Some("(a = 'order by')")))),
            ("SELECT a FROM t", None),
            ("SELECT * FROM t JOIN u USING (a)", None),
            ("SELECT * FROM t ORDER BY a LIMIT 5", None),
            ("SELECT * FROM t WHERE a > 1 LIMIT 5", None),
        ] {
            assert_eq!(table_and_condition(query), expected, "{query}");
        }
    }
}
