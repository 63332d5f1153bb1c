//! The driver for the Rust kit. It also has a naive gate without seals, for comparison. See README.md.

mod bank;
mod spans;

use std::error::Error;
use std::io::Write;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use outfall_kit::headers::BaggageMembers;
use outfall_kit::{GatedConsumer, OutboxEvent, StampingProducer, baggage};
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::producer::FutureRecord;
use rdkafka::{ClientConfig, Message};
use serde_json::{Value, json};

type Outcome = Result<(), Box<dyn Error>>;

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok()
}

fn append_line(output: &str, message: &BorrowedMessage<'_>, key: Option<&str>) -> Outcome {
    let line = format!("{} {} {}\n", message.partition(), message.offset(), key.unwrap_or("-"));
    Ok(std::fs::OpenOptions::new().create(true).append(true).open(output)?.write_all(line.as_bytes())?)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Outcome {
    let [_, brokers, group, topic, output] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("wrong arguments".into());
    };
    let mut config = ClientConfig::new();
    let producer = StampingProducer(config.set("bootstrap.servers", brokers).create()?);
    config.set("group.id", group).set("auto.offset.reset", "earliest").set("session.timeout.ms", "6000");
    config
        .set("heartbeat.interval.ms", "500")
        .set("topic.metadata.refresh.interval.ms", "1000")
        .set("fetch.queue.backoff.ms", "10");
    tracing_subscriber::fmt().with_max_level(tracing::Level::WARN).with_writer(std::io::stderr).init();
    if let Some(path) = variable("DRIVER_SPANS") {
        spans::install_sdk(&path)?;
    }
    if let Some(setup) = variable("DRIVER_BANK") {
        return bank::main(serde_json::from_str(&setup)?, config, topic, output)
            .await
            .map_err(|error| error as _);
    } else if let Some(count) = variable("DRIVER_COUNT") {
        return measure_throughput(config, topic, count.parse()?).await;
    } else if variable("DRIVER_GATE").as_deref() == Some("polling") {
        return run_polling_gate(config, group, topic, output).await;
    }
    let mut consumer = GatedConsumer::new(&config, &[topic]).await?;
    let mut fail_at = variable("DRIVER_FAIL_AT");
    let mut handle = async |message: &BorrowedMessage<'_>| -> Outcome {
        if fail_at.take_if(|offset| *offset == message.offset().to_string()).is_some() {
            return Err("failed once".into());
        }
        if let Some(url) = variable("DRIVER_DATABASE") {
            let (mut client, connection) = tokio_postgres::connect(&url, tokio_postgres::NoTls).await?;
            tokio::spawn(connection);
            let transaction = client.transaction().await?;
            outfall_kit::emit(&transaction, OutboxEvent::new("invoice", "i", "Made", json!({}))).await?;
            transaction.commit().await?;
        }
        append_line(output, message, baggage::routing_key().as_deref())?;
        if let Some(topic) = variable("DRIVER_FORWARD") {
            producer
                .send(FutureRecord::<str, _>::to(&topic).payload("{}"), None)
                .await
                .map_err(|(error, _)| error)?;
        }
        Ok(())
    };
    loop {
        match consumer.run(&mut handle).await {
            Err(outfall_kit::Error::Handler(error)) => eprintln!("{error}"),
            outcome => return Ok(outcome?),
        }
    }
}

/// Parses `wanted` records, prints the seconds that the last four fifths took, and exits.
async fn measure_throughput(mut config: ClientConfig, topic: &str, wanted: u64) -> Outcome {
    let mut count = 0;
    let mut started_at = Instant::now();
    let mut parse = |message: &BorrowedMessage<'_>| -> Outcome {
        let has_id = message.headers().is_some_and(|headers| headers.iter().any(|header| header.key == "id"));
        count += u64::from(
            has_id && serde_json::from_slice::<Value>(message.payload().unwrap_or_default())?.is_object(),
        );
        if count == wanted / 5 {
            started_at = Instant::now();
        } else if count == wanted {
            println!("{}", started_at.elapsed().as_secs_f64());
            std::process::exit(0);
        }
        Ok(())
    };
    if variable("DRIVER_GATE").is_none() {
        return Ok(GatedConsumer::new(&config, &[topic]).await?.run(async |message| parse(message)).await?);
    }
    let consumer: StreamConsumer = config.set("enable.auto.offset.store", "false").create()?;
    consumer.subscribe(&[topic])?;
    loop {
        let message = consumer.recv().await?;
        parse(&message)?;
        consumer.store_offset_from_message(&message)?;
    }
}

/// Runs the usual design of a gate, which polls for the current owner of each key. Everything else is as in a
/// real sandbox, so that a comparison shows only the effect of the seals.
async fn run_polling_gate(mut config: ClientConfig, service: &str, topic: &str, output: &str) -> Outcome {
    let url = format!(
        "{}/v1/sandboxes?service={service}",
        variable("OUTFALL_ROUTES_URL").ok_or("no route map")?.split(',').next().unwrap_or_default()
    );
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let fetch = move || {
        serde_json::from_str::<Vec<Value>>(&agent.get(&url).call().ok()?.body_mut().read_to_string().ok()?)
            .ok()
    };
    let own_sandbox = variable("OUTFALL_SANDBOX").filter(|id| !id.is_empty());
    let sandboxes = Arc::new(Mutex::new(None));
    let shared = sandboxes.clone();
    std::thread::spawn(move || {
        loop {
            if let Some(fresh) = fetch() {
                *shared.lock().unwrap() = Some(fresh);
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    });
    while sandboxes.lock().unwrap().is_none() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let find_sandbox = |test: &dyn Fn(&Value) -> bool| {
        sandboxes
            .lock()
            .unwrap()
            .iter()
            .flatten()
            .find(|sandbox| test(sandbox))
            .map(|sandbox| sandbox["sandbox"].as_str().unwrap().to_owned())
    };
    config
        .set("auto.commit.interval.ms", "200")
        .set("client.id", format!("polling-outfall-gate[{service}]"))
        .set("group.id", own_sandbox.as_ref().map_or(service.into(), |id| format!("{service}.{id}")));
    let consumer: StreamConsumer = config.set("enable.auto.offset.store", "false").create()?;
    consumer.subscribe(&[topic])?;
    while own_sandbox.is_none()
        || find_sandbox(&|sandbox| {
            sandbox["sandbox"].as_str() == own_sandbox.as_deref() && sandbox["state"] != "closing"
        })
        .is_some()
    {
        let Ok(Ok(message)) = tokio::time::timeout(Duration::from_millis(50), consumer.recv()).await else {
            continue;
        };
        let members = BaggageMembers::read(
            message
                .headers()
                .into_iter()
                .flat_map(Headers::iter)
                .map(|header| (header.key.as_bytes(), header.value)),
        );
        let key = members.routing_key();
        let owner = find_sandbox(&|sandbox| {
            sandbox["state"] == "open"
                && sandbox["keys"].as_array().unwrap().iter().any(|claimed| claimed.as_str() == key)
        });
        if owner == own_sandbox {
            append_line(output, &message, key)?;
        }
        let _ = consumer.store_offset_from_message(&message);
    }
    Ok(())
}
