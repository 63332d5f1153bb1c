//! A tolerant reader: it decodes Avro events that have a contract, and reads only the field that it needs.
//!
//!     cargo run -- BROKERS GROUP TOPIC REGISTRY_URL

use outfall_kit::{BoxError, Event, Options, Processor};
use rdkafka::ClientConfig;
use schema_registry_converter::async_impl::avro::AvroDecoder;
use schema_registry_converter::async_impl::schema_registry::SrSettings;

/// The event's other fields are ignored. In a contract, this consumer declares `reads = ["/serial"]`.
#[derive(serde::Deserialize)]
struct Withdrawn {
    serial: i64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let [_, brokers, group, topic, url] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: tolerant BROKERS GROUP TOPIC REGISTRY_URL".into());
    };
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", brokers).set("group.id", group).set("auto.offset.reset", "earliest");
    // The decoder fetches the writer's schema once for each schema id.
    let decoder = AvroDecoder::new(SrSettings::new(url.clone()));
    let show = async |event: &Event| {
        if let Some(value) = &event.value {
            let withdrawn: Withdrawn = apache_avro::from_value(&decoder.decode(Some(value)).await?.value)?;
            println!("serial {}", withdrawn.serial);
        }
        Ok(())
    };
    Ok(Processor::new(&config, &[topic], Options::default()).run(show).await?)
}
