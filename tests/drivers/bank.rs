//! The driver for the Rust kit's `Processor` and `Inbox`. README.md describes the settings in `DRIVER_BANK`.

use std::io::Write;
use std::time::Duration;

use outfall_kit::{BoxError, Event, GatedConsumer, Inbox, Options, OutboxEvent, Processor, baggage};
use rdkafka::ClientConfig;
use serde_json::{Value, from_value, json};
use tokio_postgres::types::Type;
use tokio_postgres::{Client, NoTls, Transaction};

fn options(bank: &Value) -> Result<Options, BoxError> {
    let gap_timeout = Duration::from_secs(from_value(bank["gap_seconds"].clone())?);
    let mut options = Options { backoff: Duration::from_millis(10), gap_timeout, ..Options::default() };
    for (name, value) in bank["options"].as_object().cloned().unwrap_or_default() {
        match &*name {
            "inbox" => options.inbox = from_value(value)?,
            "replays" => options.replays = from_value(value)?,
            "guard" => options.guard = from_value(value)?,
            "first" => options.first = from_value(value)?,
            "on_gap" => options.on_gap = from_value(value)?,
            "workers" => options.workers = from_value(value)?,
            "attempts" => options.attempts = from_value(value)?,
            "dead_letter_topic" => options.dead_letter_topic = from_value(value)?,
            "max_in_flight" => options.max_in_flight = from_value(value)?,
            "max_parked" => options.max_parked = from_value(value)?,
            _ => return Err(name.into()),
        }
    }
    Ok(options)
}

async fn connect(url: &str) -> Result<Client, BoxError> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await?;
    tokio::spawn(connection);
    Ok(client)
}

/// Calls the test's SQL function `book`. For the payload `swallow`, it instead causes an SQL error and
/// ignores it.
async fn book(name: &str, event: &Event, transaction: &Transaction<'_>) -> Result<(), BoxError> {
    let [key, value] =
        [&event.key, &event.value].map(|bytes| bytes.as_deref().map(|bytes| str::from_utf8(bytes).unwrap()));
    if value == Some("swallow") {
        let _ = transaction.batch_execute("SELECT 1 / 0").await;
        return Ok(());
    }
    let routing_key = baggage::routing_key();
    let texts = [Some(name), key, event.id(), value, routing_key.as_deref()];
    transaction
        .query_typed("SELECT book($1, $2, $3, $4, $5)", &texts.each_ref().map(|text| (text as _, Type::TEXT)))
        .await?;
    Ok(())
}

fn key_of(event: &Event) -> Result<&str, BoxError> {
    Ok(str::from_utf8(event.key.as_deref().ok_or("the event has no key")?)?)
}

/// Emits without a call to the kit, so the event has only the context that the processor gave the transaction.
async fn emit_with_sql(event: &Event, transaction: &Transaction<'_>) -> Result<(), BoxError> {
    let sql = "SELECT outfall.emit('invoice', $1, 'Booked', '{}')";
    transaction.query_typed(sql, &[(&key_of(event)?, Type::TEXT)]).await?;
    Ok(())
}

pub async fn main(bank: Value, mut config: ClientConfig, topic: &str, output: &str) -> Result<(), BoxError> {
    config.set("auto.commit.interval.ms", "100");
    for (name, value) in bank["config"].as_object().unwrap() {
        config.set(name, value.as_str().unwrap());
    }
    let name = bank["name"].as_str().unwrap().to_owned();
    let options = options(&bank)?;
    let emits = bank["emits"] == true;
    let Some(url) = bank["database"].as_str().map(str::to_owned) else {
        let file = std::fs::OpenOptions::new().create(true).append(true).open(output)?;
        let append_line = async |event: &Event| {
            tokio::time::sleep(Duration::from_millis(bank["nap_ms"].as_u64().unwrap())).await;
            while event.value.as_deref() == Some(b"block")
                && !std::fs::exists(bank["unblock"].as_str().unwrap())?
            {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            assert_ne!(event.value.as_deref(), Some(&b"fail"[..]));
            let key = key_of(event)?;
            Ok((&file).write_all(format!("{} {} {key}\n", event.partition, event.offset).as_bytes())?)
        };
        return Ok(Processor::new(&config, &[topic], options).run(append_line).await?);
    };
    if bank["is_alone"] == true {
        let mut consumer = GatedConsumer::new(&config, &[topic]).await?;
        let mut client = connect(&url).await?;
        let inbox = Inbox {
            replays: options.replays,
            ..Inbox::new(consumer.gate().baseline_group(), consumer.gate().sandbox())
        };
        let accept = async |message: &rdkafka::message::BorrowedMessage<'_>| {
            let transaction = client.transaction().await?;
            let event = Event::from(message);
            if inbox.accept(&transaction, &event).await? {
                book(&name, &event, &transaction).await?;
                if emits {
                    let invoice = OutboxEvent::new("invoice", key_of(&event)?, "Booked", json!({}));
                    outfall_kit::emit(&transaction, invoice).await?;
                }
            }
            Ok::<_, BoxError>(transaction.commit().await?)
        };
        return Ok(consumer.run(accept).await?);
    }
    let run = Processor::new(&config, &[topic], options).run_in(
        async move || connect(&url).await,
        async move |event, transaction| {
            book(&name, event, transaction).await?;
            if emits { emit_with_sql(event, transaction).await } else { Ok(()) }
        },
    );
    // Spawning proves that the processor's future is `Send`, which applications need.
    Ok(tokio::spawn(run).await??)
}
