//! `outfall routes serve`.

use std::sync::Arc;

use outfall_core::fault::{Class, Code, Fault};

use super::arguments::Serve;
use crate::cli::output::{CommandError, Exit};
use crate::cli::signals::Signals;
use crate::config::{self, WorkerSettings};
use crate::http;
use crate::sandboxes::remote::RouteServerClient;
use crate::sandboxes::route_map::{self, RouteMap};
use crate::sandboxes::signadot::{self, Signadot};
use crate::sandboxes::{api, reaper};

pub async fn serve(arguments: Serve, settings: &WorkerSettings) -> Result<Exit, CommandError> {
    let Serve { database, signadot, signadot_service, .. } = arguments;
    let (database, kafka) = config::route_map_servers(
        database.as_deref(),
        settings.brokers.as_deref(),
        settings.logins.as_deref(),
    )
    .map_err(CommandError)?;
    let address = settings.listen.ok_or_else(|| {
        Fault::new(Code::File, "the route map cannot run with `listen` off", "Give --listen an address.")
    })?;
    let server = signadot.map(|url| RouteServerClient::new(&url, None, signadot::TIMEOUT)).transpose()?;
    let (map, mut signals) = (Arc::new(RouteMap::new(database, kafka)), Signals::catch()?);
    let work = async {
        match map.check().await {
            Err(fault) if fault.class == Class::NeedsPerson => {
                return Err(fault.without_file(route_map::RIGHTS));
            }
            Err(fault) => tracing::warn!(code = fault.code.name(), "not ready yet: {fault}"),
            Ok(()) => {}
        }
        // Consumers run as other users and need snapshots, which hold no payload.
        http::serve_with(address, settings, api::router(map.clone()), http::LocalReads::AnyUser).await?;
        if let Some(server) = server {
            tokio::spawn(Signadot { server, services: signadot_service }.mirror(map.clone()));
        }
        reaper::keep_tidy(map).await;
        Ok(())
    };
    // Every step can be taken up by another replica, so there is nothing to finish.
    tokio::select! { outcome = work => outcome?, () = signals.next() => tracing::info!("stopping") }
    Ok(Exit::Done)
}
