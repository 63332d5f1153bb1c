//! Follows the worker's files, and starts, restarts or stops just the connectors that have changed.
//!
//! The files are polled, because that also works for the symbolic links that Kubernetes swaps, and on network file systems. A
//! file with a problem changes nothing: the connectors that came from it go on as they are.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use outfall_core::fault::{Code, Fault, Reason};
use outfall_core::text::counted;
use tokio::sync::Notify;
use tokio::task::block_in_place;

use super::members::{FileProblem, Member, Worker};
use crate::config::{self, Connector, WorkerDefaults};

/// A change is loaded once the files have been the same for this long, so that a file is not read while it is being written.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A problem can end without a change to the connector's file, as when a secret's file appears.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// Each file, with numbers that change whenever it is written or replaced.
type Stamps = Vec<(PathBuf, Option<[i64; 4]>)>;

/// The connectors and the problems of a worker's files.
#[derive(Default)]
pub struct Files {
    pub valid: Vec<Connector>,
    pub problems: Vec<(PathBuf, Fault)>,
}

impl Files {
    pub fn load(paths: &[PathBuf], defaults: &WorkerDefaults) -> Files {
        let mut files = Files::default();
        for (path, loaded) in config::load_files(paths, defaults) {
            files.valid.extend(loaded.connector.filter(|_| loaded.problems.is_empty()));
            files.problems.extend(loaded.problems.into_iter().map(|problem| (path.clone(), problem)));
        }
        files
    }

    /// Whether a worker can start with the valid connectors alone. It cannot if the command line names a path that does not
    /// exist, or if two files want to be the same connector, because either could be the wrong one.
    pub fn can_start_despite_problems(&self) -> bool {
        !self.valid.is_empty()
            && self.problems.iter().all(|(path, problem)| path.exists() && problem.reason != Reason::Conflict)
    }
}

pub struct Reloader {
    paths: Vec<PathBuf>,
    /// The files as they were just before they were last loaded.
    loaded: Stamps,
    /// Notify this to load the files at once.
    pub request: Arc<Notify>,
}

impl Reloader {
    /// Call this before the first load, so that no change can fall between the two.
    pub fn new(paths: Vec<PathBuf>) -> Reloader {
        Reloader { loaded: stamps(&paths), paths, request: Arc::default() }
    }

    /// Runs until it is dropped.
    pub async fn run(mut self, worker: Arc<Worker>) {
        if !self.paths.iter().all(|path| path.is_file() || path.is_dir()) {
            loop {
                self.request.notified().await;
                tracing::warn!("cannot reload, because one of the paths is a pipe. Restart the worker.");
            }
        }
        let mut previous = self.loaded.clone();
        let mut loaded_at = Instant::now();
        loop {
            let is_requested = tokio::time::timeout(POLL_INTERVAL, self.request.notified()).await.is_ok();
            let current = block_in_place(|| stamps(&self.paths));
            let is_retry_due =
                !worker.file_problems.borrow().is_empty() && loaded_at.elapsed() >= RETRY_INTERVAL;
            if is_requested || (current == previous && (current != self.loaded || is_retry_due)) {
                let changes = block_in_place(|| self.reload(&worker));
                if is_requested || changes > 0 {
                    tracing::info!("reloaded the files, with {}", counted(changes, "change"));
                }
                self.loaded.clone_from(&current);
                loaded_at = Instant::now();
            }
            previous = current;
        }
    }

    /// Returns the number of connectors that it has added, changed or removed.
    fn reload(&self, worker: &Worker) -> u64 {
        let Files { mut valid, mut problems } = Files::load(&self.paths, &worker.defaults);
        let members = worker.members();
        for earlier in members
            .iter()
            .filter(|member| member.is_from_file)
            .filter_map(|member| member.connector.as_deref())
        {
            if let Some(problem) = accidental_removal(earlier, &valid, &problems, &members) {
                valid.retain(|new| new.edition.path != earlier.edition.path);
                problems.push((earlier.edition.path.clone(), problem));
            }
        }
        // A connector that is refused for a conflict makes its own file invalid, which can keep another old connector.
        let kept = loop {
            let kept = Vec::from_iter(members.iter().filter(|member| is_kept(member, &valid, &problems)));
            let conflict_of = |(index, new): (usize, &Connector)| {
                Some((
                    index,
                    config::find_conflict(new, kept.iter().filter_map(|member| member.connector.as_deref()))?,
                ))
            };
            let Some((index, conflict)) = valid.iter().enumerate().find_map(conflict_of) else { break kept };
            problems.push((valid.remove(index).edition.path, conflict));
        };

        let mut changes = 0;
        for member in &members {
            let is_kept = kept.iter().any(|kept| kept.name == member.name);
            let own_problems = problems.iter().filter(|(path, _)| is_kept && is_from(member, path));
            member
                .status
                .with(|status| status.file_problems = own_problems.map(|(_, fault)| fault.clone()).collect());
            if !is_kept && valid.iter().all(|new| new.name != member.name) {
                tracing::warn!(
                    connector = member.name,
                    "stopping, because its file is gone. Its slot holds WAL until a worker runs it, or until `outfall drop`."
                );
                worker.remove_member(&member.name);
                changes += 1;
            }
        }
        for connector in valid {
            changes += u64::from(apply(worker, connector));
        }
        worker.report_file_problems(problems.into_iter().map(|(_, problem)| problem));
        changes
    }
}

impl Worker {
    /// Logs the problems that are new, and keeps all of them for the metrics and the console.
    pub fn report_file_problems(&self, problems: impl Iterator<Item = Fault>) {
        let members = self.members();
        let with_effect = |fault: Fault| FileProblem {
            has_earlier_version: members
                .iter()
                .any(|it| it.status.with(|status| status.file_problems.contains(&fault))),
            fault,
        };
        let problems = Vec::from_iter(problems.map(with_effect));
        let known = self.file_problems.send_replace(problems.clone());
        for problem in problems.iter().filter(|problem| !known.contains(problem)) {
            let FileProblem { fault, has_earlier_version } = problem;
            let effect = if *has_earlier_version {
                "a changed file is not in force"
            } else {
                "a connector does not run"
            };
            tracing::error!(code = fault.code.name(), "{effect}: {fault}");
        }
    }
}

/// Returns a problem if the files no longer have the connector, and that looks like a mistake.
fn accidental_removal(
    earlier: &Connector,
    valid: &[Connector],
    problems: &[(PathBuf, Fault)],
    members: &[Member],
) -> Option<Fault> {
    let path = &earlier.edition.path;
    if valid.iter().any(|new| new.name == earlier.name)
        || problems.iter().any(|(invalid, _)| path.starts_with(invalid))
    {
        return None;
    }
    let is_new = |connector: &&Connector| members.iter().all(|member| member.name != connector.name);
    let in_same_file = Vec::from_iter(valid.iter().filter(|new| new.edition.path == *path));
    let (cause, fix) = if in_same_file
        .iter()
        .copied()
        .filter(is_new)
        .any(|new| new.postgres.slot != earlier.postgres.slot)
    {
        (
            "has given its connector another name, which would start from nothing with a new slot",
            "Change the name back. To add a connector, give it a file of its own.",
        )
    } else if in_same_file.is_empty() && path.exists() {
        ("no longer describes a connector", "Correct the file, or remove it to stop the connector.")
    } else if problems.iter().any(|(invalid, _)| !members.iter().any(|member| is_from(member, invalid))) {
        ("is gone, but may have become the new file that is invalid", "Correct or remove that new file.")
    } else {
        return None;
    };
    Some(Fault::new(Code::File, format!("{} {cause}", earlier.file), fix))
}

/// Whether the member goes on as it is, because it comes from the API or because its file has a problem.
fn is_kept(member: &Member, valid: &[Connector], problems: &[(PathBuf, Fault)]) -> bool {
    // A file with several connectors can have a problem in another one.
    let is_still_valid =
        valid.iter().any(|new| new.name == member.name && is_from(member, &new.edition.path));
    !member.is_from_file || (!is_still_valid && problems.iter().any(|(path, _)| is_from(member, path)))
}

/// Whether the member's file is `path`, or is in that folder.
fn is_from(member: &Member, path: &std::path::Path) -> bool {
    member.is_from_file
        && member.connector.as_ref().is_some_and(|connector| connector.edition.path.starts_with(path))
}

/// Gives the worker a connector from a valid file. Returns whether that starts or restarts it.
fn apply(worker: &Worker, connector: Connector) -> bool {
    let name = connector.name.clone();
    let earlier = worker.member(&name).and_then(|member| member.connector);
    if let Some(earlier) =
        earlier.as_deref().filter(|earlier| earlier.edition.digest == connector.edition.digest)
    {
        // The file may have been moved or written again. The running connector keeps what it has learned.
        let Connector { file, edition, .. } = connector;
        if (&edition.path, edition.written_at) != (&earlier.edition.path, earlier.edition.written_at) {
            worker.set_connector(&name, Some(Arc::new(Connector { file, edition, ..earlier.clone() })));
        }
        return false;
    }
    for warning in connector.warnings() {
        tracing::warn!(connector = name, "{warning}");
    }
    if earlier.is_some() {
        tracing::info!(connector = name, "restarting, because its file has changed");
        worker.set_connector(&name, Some(Arc::new(connector)));
    } else {
        tracing::info!(connector = name, "starting, because its file is new");
        worker.add_member(name, Some(connector));
    }
    true
}

fn stamps(paths: &[PathBuf]) -> Stamps {
    let stamp = |file: PathBuf| {
        let numbers =
            file.metadata().ok().map(|it| [it.ino() as i64, it.size() as i64, it.ctime(), it.ctime_nsec()]);
        (file, numbers)
    };
    paths.iter().flat_map(|path| config::possible_configs(path)).map(stamp).collect()
}
