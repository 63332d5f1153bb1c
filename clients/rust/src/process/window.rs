//! Tracks the records in flight: which may run next, and how far each partition may be committed.
//!
//! Each entity has a queue of jobs, called its lane. Only the first job of a lane can be taken, and the next
//! one waits until that job is finished. An entity's jobs therefore run in order, one at a time.
//!
//! A partition is committed up to its oldest unfinished job. The jobs of a revoked partition are dropped
//! without being finished, so the committed offset never passes them, and the partition's next owner receives
//! them again.
//!
//! This module does no I/O and reads no clock.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;

/// A topic and a partition number.
pub type PartitionId = (String, i32);
/// A topic and a Kafka key, which together identify an entity.
pub type Lane = (String, Vec<u8>);

pub struct Window<T> {
    max_jobs: usize,
    max_bytes: usize,
    jobs: usize,
    bytes: usize,
    /// The number for the next job. Jobs are numbered in order of arrival.
    next_number: u64,
    partitions: HashMap<PartitionId, PartitionState>,
    /// For each busy lane, the jobs that wait behind its first job.
    lanes: HashMap<Lane, VecDeque<Job<T>>>,
    /// The jobs that may run now, by number.
    ready: BTreeMap<u64, Job<T>>,
    /// The jobs that are pausing before a retry, by due time and number.
    delayed: BTreeMap<(Instant, u64), Job<T>>,
}

#[derive(Default)]
struct PartitionState {
    /// A job with a lower number belongs to an earlier assignment of this partition.
    first_number: u64,
    /// The offset of each unfinished job, by job number.
    unfinished: BTreeMap<u64, i64>,
    /// The offset after the last record that was added or skipped.
    next_offset: Option<i64>,
    running: usize,
    is_revoked: bool,
}

pub struct Job<T> {
    number: u64,
    partition_id: PartitionId,
    lane: Option<Lane>,
    size: usize,
    pub task: T,
}

impl<T> Window<T> {
    pub fn new(max_jobs: usize, max_bytes: usize) -> Window<T> {
        Window {
            max_jobs,
            max_bytes,
            jobs: 0,
            bytes: 0,
            next_number: 0,
            partitions: HashMap::new(),
            lanes: HashMap::new(),
            ready: BTreeMap::new(),
            delayed: BTreeMap::new(),
        }
    }

    pub fn has_room(&self) -> bool {
        self.jobs < self.max_jobs && self.bytes < self.max_bytes
    }

    /// The time at which the first delayed job may run.
    pub fn next_due_at(&self) -> Option<Instant> {
        self.delayed.keys().next().map(|(at, _)| *at)
    }

    pub fn has_lane(&self, lane: &Lane) -> bool {
        self.lanes.contains_key(lane)
    }

    /// Adds a job. A job without an offset does not delay any commit. A job without a lane runs in any order.
    pub fn add(
        &mut self,
        partition_id: PartitionId,
        offset: Option<i64>,
        lane: Option<Lane>,
        size: usize,
        task: T,
    ) {
        let number = self.next_number;
        let partition = self.partition(partition_id.clone());
        if let Some(offset) = offset {
            partition.unfinished.insert(number, offset);
            partition.next_offset = Some(offset + 1);
        }
        self.next_number += 1;
        self.jobs += 1;
        self.bytes += size;
        let job = Job { number, partition_id, lane, size, task };
        if let Some(waiting) = job.lane.as_ref().and_then(|lane| self.lanes.get_mut(lane)) {
            waiting.push_back(job);
        } else {
            if let Some(lane) = &job.lane {
                self.lanes.insert(lane.clone(), VecDeque::new());
            }
            self.ready.insert(number, job);
        }
    }

    /// Records an offset that needs no job, so that a commit can pass it.
    pub fn skip(&mut self, partition_id: PartitionId, offset: i64) {
        self.partition(partition_id).next_offset = Some(offset + 1);
    }

    /// Takes the oldest job that may run. Return it with [`Window::finish`] or [`Window::delay`].
    pub fn take(&mut self, now: Instant) -> Option<Job<T>> {
        while let Some(due) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            self.ready.insert(due.key().1, due.remove());
        }
        loop {
            let (_, job) = self.ready.pop_first()?;
            match self.partition_of(&job).filter(|partition| !partition.is_revoked) {
                Some(partition) => {
                    partition.running += 1;
                    return Some(job);
                }
                None => self.remove(job),
            }
        }
    }

    pub fn finish(&mut self, job: Job<T>) {
        if let Some(partition) = self.partition_of(&job) {
            partition.running -= 1;
            partition.unfinished.remove(&job.number);
        }
        self.remove(job);
    }

    /// Returns a job that must run again at `until`. Its lane stays blocked until the job is finished.
    pub fn delay(&mut self, job: Job<T>, until: Instant) {
        if let Some(partition) = self.partition_of(&job) {
            partition.running -= 1;
            if !partition.is_revoked {
                self.delayed.insert((until, job.number), job);
                return;
            }
        }
        self.remove(job);
    }

    /// Prevents any further job of these partitions from starting.
    pub fn revoke(&mut self, partition_ids: &[PartitionId]) {
        for partition_id in partition_ids {
            self.partition(partition_id.clone()).is_revoked = true;
        }
        // Their delayed jobs become ready, so that `take` drops them and frees their lanes without delay.
        let dropped = self.delayed.extract_if(.., |_, job| partition_ids.contains(&job.partition_id));
        self.ready.extend(dropped.map(|(_, job)| (job.number, job)));
    }

    pub fn is_revoked_job_running(&self) -> bool {
        self.partitions.values().any(|partition| partition.is_revoked && partition.running > 0)
    }

    pub fn forget_revoked(&mut self) {
        self.partitions.retain(|_, partition| !partition.is_revoked);
    }

    /// Returns the offset that may be committed for each partition.
    pub fn offsets(&self) -> BTreeMap<PartitionId, i64> {
        let offset = |partition: &PartitionState| {
            partition.unfinished.values().next().copied().or(partition.next_offset)
        };
        self.partitions
            .iter()
            .filter_map(|(partition_id, partition)| Some((partition_id.clone(), offset(partition)?)))
            .collect()
    }

    fn partition(&mut self, partition_id: PartitionId) -> &mut PartitionState {
        self.partitions
            .entry(partition_id)
            .or_insert_with(|| PartitionState { first_number: self.next_number, ..PartitionState::default() })
    }

    /// Returns the job's partition, or `None` if the job belongs to an earlier assignment of it.
    fn partition_of(&mut self, job: &Job<T>) -> Option<&mut PartitionState> {
        self.partitions.get_mut(&job.partition_id).filter(|partition| partition.first_number <= job.number)
    }

    /// Frees the job's room in the window, and makes the next job of its lane ready.
    fn remove(&mut self, job: Job<T>) {
        self.jobs -= 1;
        self.bytes -= job.size;
        let Some(lane) = job.lane else { return };
        if let Some(next) = self.lanes.get_mut(&lane).and_then(VecDeque::pop_front) {
            self.ready.insert(next.number, next);
        } else {
            self.lanes.remove(&lane);
        }
    }
}
