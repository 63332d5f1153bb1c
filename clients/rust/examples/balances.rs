//! Keeps each account's balance, by applying each event once and in order.
//!
//!     cargo run --features postgres --example balances -- BROKERS GROUP TOPIC DATABASE_URL
//!
//! First apply the output of `outfall sql` to the database, and create the table:
//!
//!     CREATE TABLE balances (account text PRIMARY KEY, cents bigint)

use outfall_kit::{BoxError, Event, Options, Processor};
use rdkafka::ClientConfig;
use serde_json::Value;
use tokio_postgres::{Client, NoTls, Transaction};

async fn connect(url: &str) -> Result<Client, BoxError> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

async fn book(event: &Event, transaction: &Transaction<'_>) -> Result<(), BoxError> {
    let account = str::from_utf8(event.key.as_deref().unwrap_or_default())?;
    let payload: Value = serde_json::from_slice(event.value.as_deref().unwrap_or_default())?;
    let cents = payload["cents"].as_i64().ok_or("the event has no cents")?;
    let sql = "INSERT INTO balances VALUES ($1, $2) ON CONFLICT (account) DO UPDATE SET cents = balances.cents + $2";
    transaction.execute(sql, &[&account, &cents]).await?;
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let [_, brokers, group, topic, url] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: balances BROKERS GROUP TOPIC DATABASE_URL".into());
    };
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers).set("group.id", group).set("auto.offset.reset", "earliest");
    let dead_letter_topic = Some("balances.dead-letters".into());
    let options = Options { inbox: true, guard: true, workers: 8, dead_letter_topic, ..Options::default() };
    Ok(Processor::new(&config, &[topic], options).run_in(async || connect(url).await, book).await?)
}
