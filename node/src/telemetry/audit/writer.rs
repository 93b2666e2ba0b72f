//! The audit log's own thread: turns batches of records into lines, and accounts for any it loses.

use std::{
    fs::DirBuilder,
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use super::{
    Event, Record,
    files::{self, Appender, Journal},
    throttle::Throttle,
};
use crate::telemetry::spool::{Batch, Sink};

pub struct Writer {
    directory: PathBuf,
    max_size: u64,
    throttle: Arc<Throttle>,
    /// Records that were lost, and that no line accounts for yet.
    unreported: u64,
    failing: bool,
}

impl Writer {
    pub fn open(home: &Path, max_size: u64, throttle: Arc<Throttle>) -> io::Result<Self> {
        let directory = files::directory(home);
        let writer = Self { directory, max_size, throttle, unreported: 0, failing: false };
        writer.make_directory().map(|()| writer)
    }

    fn make_directory(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)
    }

    /// Returns how many of the records were lost.
    fn append(&mut self, journal: Journal, records: &[Record]) -> u64 {
        let mut lines = Vec::new();
        for record in records.iter().filter(|record| record.journal == journal) {
            serde_json::to_writer(&mut lines, record).expect("a record is plain JSON");
            lines.push(b'\n');
        }
        let mut unwritten = lines.as_slice();
        if !unwritten.is_empty() {
            let appender = Appender::new(journal, &self.directory, self.max_size);
            let appended = self.make_directory().and_then(|()| appender.append(&mut unwritten));
            if let (Err(cause), false) = (&appended, self.failing) {
                tracing::error!(%cause, "audit records are dropped until they can be written again");
            }
            self.failing = appended.is_err();
        }
        memchr::memchr_iter(b'\n', unwritten).count() as u64
    }
}

impl Sink<Record> for Writer {
    fn write(&mut self, batch: Batch<Record>) -> u64 {
        let mut records = batch.items;
        for (caller, count) in self.throttle.take_omitted(batch.flush) {
            let journal = if caller.is_some() { Journal::Activity } else { Journal::Strangers };
            records.push(Record::now(journal, "refusals_omitted", Event::Gap { caller, count }));
        }
        let lost = Journal::ALL.into_iter().map(|journal| self.append(journal, &records)).sum();
        self.unreported += batch.dropped + lost;
        if self.unreported > 0 && lost == 0 {
            let gap = Event::Gap { caller: None, count: self.unreported };
            let record = Record::now(Journal::Activity, "records_dropped", gap);
            if self.append(Journal::Activity, &[record]) == 0 {
                self.unreported = 0;
            }
        }
        lost
    }

    fn due(&self) -> Option<Instant> {
        self.throttle.window_ends()
    }
}
