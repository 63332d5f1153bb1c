//! The records in flight: which may run, and how far each partition may be committed. It does no I/O.
//!
//! Only the first job of a lane can be taken, and the lane stays closed until that is finished, so an entity's
//! jobs run in order and one at a time. A partition's offset is that of its oldest unfinished job. The jobs of a
//! revoked partition are dropped without being finished, so its offset never passes them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Instant;

pub type Place = (String, i32);
/// A topic and a key.
pub type Lane = (String, Vec<u8>);

pub struct Window<T> {
    max_jobs: usize,
    max_bytes: usize,
    jobs: usize,
    bytes: usize,
    count: u64,
    partitions: HashMap<Place, Partition>,
    /// The jobs behind each lane's first.
    lanes: HashMap<Lane, VecDeque<Job<T>>>,
    ready: BTreeMap<u64, Job<T>>,
    delayed: BTreeMap<(Instant, u64), Job<T>>,
}

#[derive(Default)]
struct Partition {
    /// Jobs with lower numbers are of an earlier assignment.
    first_number: u64,
    /// Offsets, by the job's number.
    unfinished: BTreeMap<u64, i64>,
    end: Option<i64>,
    running: usize,
    is_revoked: bool,
}

pub struct Job<T> {
    number: u64,
    place: Place,
    lane: Option<Lane>,
    size: usize,
    pub task: T,
}

impl<T> Window<T> {
    pub fn new(max_jobs: usize, max_bytes: usize) -> Window<T> {
        let (partitions, lanes, ready, delayed) = Default::default();
        Window { max_jobs, max_bytes, jobs: 0, bytes: 0, count: 0, partitions, lanes, ready, delayed }
    }

    pub fn has_room(&self) -> bool {
        self.jobs < self.max_jobs && self.bytes < self.max_bytes
    }

    pub fn wakes_at(&self) -> Option<Instant> {
        self.delayed.keys().next().map(|(at, _)| *at)
    }

    pub fn has_lane(&self, lane: &Lane) -> bool {
        self.lanes.contains_key(lane)
    }

    /// A job without an offset holds no commit back. One without a lane has no order.
    pub fn add(&mut self, place: Place, offset: Option<i64>, lane: Option<Lane>, size: usize, task: T) {
        let (number, partition) = (self.count, self.partition(place.clone()));
        if let Some(offset) = offset {
            partition.unfinished.insert(number, offset);
            partition.end = Some(offset + 1);
        }
        (self.count, self.jobs, self.bytes) = (number + 1, self.jobs + 1, self.bytes + size);
        let job = Job { number, place, lane, size, task };
        if let Some(behind) = job.lane.as_ref().and_then(|lane| self.lanes.get_mut(lane)) {
            behind.push_back(job);
        } else {
            self.lanes.extend(job.lane.clone().map(|lane| (lane, VecDeque::new())));
            self.ready.insert(number, job);
        }
    }

    pub fn skip(&mut self, place: Place, offset: i64) {
        self.partition(place).end = Some(offset + 1);
    }

    /// The oldest job that may run. Give it back with [`Window::finish`] or [`Window::delay`].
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
                None => self.leave(job),
            }
        }
    }

    pub fn finish(&mut self, job: Job<T>) {
        if let Some(partition) = self.partition_of(&job) {
            partition.running -= 1;
            partition.unfinished.remove(&job.number);
        }
        self.leave(job);
    }

    pub fn delay(&mut self, job: Job<T>, until: Instant) {
        let is_kept = self.partition_of(&job).is_some_and(|partition| {
            partition.running -= 1;
            !partition.is_revoked
        });
        if is_kept {
            self.delayed.insert((until, job.number), job);
        } else {
            self.leave(job);
        }
    }

    /// No job of theirs starts from now on.
    pub fn revoke(&mut self, places: &[Place]) {
        places.iter().for_each(|place| self.partition(place.clone()).is_revoked = true);
        let dropped = self.delayed.extract_if(.., |_, job| places.contains(&job.place));
        self.ready.extend(dropped.map(|(_, job)| (job.number, job)));
    }

    pub fn is_revoked_job_running(&self) -> bool {
        self.partitions.values().any(|partition| partition.is_revoked && partition.running > 0)
    }

    pub fn forget_revoked(&mut self) {
        self.partitions.retain(|_, partition| !partition.is_revoked);
    }

    /// What may be committed.
    pub fn offsets(&self) -> BTreeMap<Place, i64> {
        let offset = |partition: &Partition| partition.unfinished.values().next().copied().or(partition.end);
        self.partitions
            .iter()
            .filter_map(|(place, partition)| Some((place.clone(), offset(partition)?)))
            .collect()
    }

    fn partition(&mut self, place: Place) -> &mut Partition {
        self.partitions
            .entry(place)
            .or_insert_with(|| Partition { first_number: self.count, ..Partition::default() })
    }

    fn partition_of(&mut self, job: &Job<T>) -> Option<&mut Partition> {
        self.partitions.get_mut(&job.place).filter(|partition| partition.first_number <= job.number)
    }

    fn leave(&mut self, job: Job<T>) {
        (self.jobs, self.bytes) = (self.jobs - 1, self.bytes - job.size);
        let Some(lane) = job.lane else { return };
        match self.lanes.get_mut(&lane).and_then(VecDeque::pop_front) {
            Some(next) => drop(self.ready.insert(next.number, next)),
            None => drop(self.lanes.remove(&lane)),
        }
    }
}
