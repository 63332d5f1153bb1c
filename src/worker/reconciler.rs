//! Brings one connector into the state that is wanted, and starts it anew when that or its config changes.

use std::sync::Arc;
use std::time::Duration;

use outfall_core::fault::{Code, Fault};
use tokio_util::sync::CancellationToken;

use super::config_topic::ConfigTopic;
use super::shared_state::{SharedState, Update, Wanted};
use super::supervisor::{self, FAILED_PAUSE};
use super::{Member, Worker};
use crate::config::Connector;
use crate::pipeline::State;
use crate::postgres::Session;
use crate::postgres::catalog::slot;

const REPORT_INTERVAL: Duration = Duration::from_millis(500);
const YIELD_POLL: Duration = Duration::from_millis(100);
/// Some other program may have the slot, so a pause shows after this many looks in any case.
const YIELD_POLLS: u32 = 300;
const PAUSED_POLL: Duration = Duration::from_secs(10);

/// Ends when the connector is deleted, or at `stop`.
pub async fn reconcile(worker: Arc<Worker>, mut member: Member, stop: CancellationToken) {
    let mut changes = ConfigTopic::changes(worker.board.as_ref());
    // A standby that started before it knew of a pause would undo it.
    while let Some(board) = worker.board.as_ref().filter(|board| board.listings().is_none()) {
        board
            .fault()
            .inspect(|fault| member.status.with(|status| status.fail(State::Retrying, fault.clone())));
        tokio::select! { () = stop.cancelled() => return, () = changes.next() => {} }
    }
    while !stop.is_cancelled() {
        let listing = worker.listing(&member.name);
        if !member.is_from_file && listing.config.is_none() {
            return worker.lock().retain(|other| other.name != member.name);
        }
        let (loaded, turn) = (load(&worker, &mut member, &listing), stop.child_token());
        let order = |it: &SharedState| {
            (it.wanted == Wanted::Running, it.epoch, it.config.is_some(), it.unreadable.len())
        };
        let change = async {
            while order(&worker.listing(&member.name)) == order(&listing) {
                tokio::select! {
                    () = changes.next() => {}
                    () = member.restart.notified() => break,
                    () = turn.cancelled() => break,
                }
            }
            turn.cancel();
        };
        let work = async {
            match loaded {
                Ok(connector) if listing.wanted == Wanted::Running => {
                    run(&worker, &member, connector, &turn).await
                }
                Ok(connector) => drop(turn.run_until_cancelled(rest(&member, &connector)).await),
                Err(fault) => {
                    tracing::error!(connector = member.name, code = fault.code.name(), "failed: {fault}");
                    member.status.with(|status| status.fail(State::Failed, fault));
                    let _ = tokio::time::timeout(FAILED_PAUSE, turn.cancelled()).await;
                }
            }
            turn.cancel();
        };
        tokio::join!(change, work);
    }
}

fn load(worker: &Worker, member: &mut Member, listing: &SharedState) -> Result<Arc<Connector>, Fault> {
    if !listing.unreadable.is_empty() {
        return Err(Fault::new(
            Code::File,
            "a later release of Outfall has stored this connector's config or state",
            "Upgrade this worker.",
        ));
    }
    if let Some(config) = listing.config.as_ref().filter(|_| !member.is_from_file) {
        let loaded =
            worker.load(&member.name, config, |other| other.is_from_file || other.name < member.name);
        member.connector = loaded.connector.filter(|_| loaded.problems.is_empty()).map(Arc::new);
        worker
            .lock()
            .iter_mut()
            .filter(|known| known.name == member.name)
            .for_each(|known| *known = member.clone());
        loaded.problems.into_iter().next().map_or(Ok(()), Err)?;
    }
    member.connector.clone().ok_or_else(|| Fault::internal("the reading of a config"))
}

async fn run(worker: &Worker, member: &Member, connector: Arc<Connector>, turn: &CancellationToken) {
    member.status.with(|status| {
        status.fault = None;
        status.enter(State::Starting)
    });
    tokio::select! {
        _ = supervisor::supervise(connector, member.status.clone(), turn.clone(), false) => {}
        () = report(worker, member) => {}
    }
}

/// Tells the other workers who publishes, and to which topics. It never ends.
async fn report(worker: &Worker, member: &Member) {
    let Some(board) = &worker.board else { return std::future::pending().await };
    let mut is_announced = false;
    loop {
        tokio::time::sleep(REPORT_INTERVAL).await;
        if !board.has_topic() {
            continue;
        }
        let (is_publishing, used) =
            member.status.with(|status| (status.state.is_publishing(), std::mem::take(&mut status.topics)));
        let known = worker.listing(&member.name).topics;
        let holder = (is_publishing && !is_announced).then(|| Update::Holder(worker.id.clone()));
        let notes = Vec::from_iter(
            holder.into_iter().chain((!used.is_subset(&known)).then(|| Update::Topics(&known | &used))),
        );
        let is_written = notes.is_empty() || board.write(&member.name, &notes).await.is_ok();
        is_announced = is_publishing && (is_written || is_announced);
        if !is_written {
            member.status.with(|status| status.topics.extend(used));
        }
    }
}

/// Shows as paused once no worker has the slot, and keeps the slot's figures fresh, since it holds WAL.
async fn rest(member: &Member, connector: &Connector) {
    for look in 0.. {
        let read = async {
            slot::read(&Session::connect(&connector.postgres.conninfo).await?, &connector.postgres).await
        };
        let slot = read.await.ok().flatten();
        let is_paused = look >= YIELD_POLLS || slot.as_ref().is_none_or(|state| state.holder.is_none());
        let is_paused = member.status.with(|status| {
            if is_paused && status.state != State::Paused {
                tracing::info!(connector = member.name, "paused. Its slot holds WAL until it is resumed.");
                status.enter(State::Paused);
            }
            status.slot = slot;
            status.state == State::Paused
        });
        tokio::time::sleep(if is_paused { PAUSED_POLL } else { YIELD_POLL }).await;
    }
}
