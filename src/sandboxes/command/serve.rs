//! `outfall routes serve`, which runs one instance of the route map.

use std::sync::Arc;

use outfall_core::fault::{Class, Code, Fault};

use super::arguments::ServeArguments;
use crate::cli::output::{CommandError, Exit};
use crate::cli::signals::Signals;
use crate::config::{self, WorkerSettings};
use crate::http;
use crate::sandboxes::remote::RouteServerClient;
use crate::sandboxes::route_map::{self, RouteMap};
use crate::sandboxes::signadot::{self, SignadotMirror};
use crate::sandboxes::{api, reaper};

pub async fn serve(arguments: ServeArguments, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let (database, kafka) = config::route_map_servers(
        arguments.database.as_deref(),
        settings.brokers.as_deref(),
        settings.logins.as_deref(),
    )
    .map_err(CommandError)?;
    let address = settings.listen.ok_or_else(|| {
        Fault::new(Code::File, "the route map cannot run with `listen` off", "Give --listen an address.")
    })?;
    let mut mirror = None;
    if let Some(url) = &arguments.signadot {
        let client = RouteServerClient::new(url, None, signadot::REQUEST_TIMEOUT)?;
        mirror = Some(SignadotMirror::new(client, arguments.signadot_service));
    }
    let map = Arc::new(RouteMap::new(database, kafka));
    let mut signals = Signals::catch()?;
    let work = async {
        match map.check().await {
            Err(fault) if fault.class == Class::NeedsPerson => {
                return Err(fault.without_file(route_map::PERMISSIONS));
            }
            Err(fault) => tracing::warn!(code = fault.code.name(), "not ready yet: {fault}"),
            Ok(()) => {}
        }
        http::serve_with(address, settings, api::router(map.clone()), api::is_consumer_request).await?;
        if let Some(mirror) = mirror {
            tokio::spawn(mirror.run(map.clone()));
        }
        reaper::run(map).await;
        Ok(())
    };
    // A signal stops the work at once, because another instance, or the next start, can repeat any step.
    tokio::select! {
        outcome = work => outcome?,
        () = signals.next() => tracing::info!("stopping"),
    }
    Ok(Exit::Done)
}
