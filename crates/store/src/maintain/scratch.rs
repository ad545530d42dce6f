//! The workspaces and the prepared dictionary that all of maintenance shares. Spreads a walk over the threads.

use std::io;
use std::sync::{Arc, RwLock};

use denseram_codec::Object;
use denseram_codec::dictionary::EncodingDictionary;
use denseram_codec::zstd::{CompressorInput, Effort};
use denseram_linux::Unpoisoned;

use super::assistant::{Assistant, MOST_ASSISTANTS};
use super::task::{Task, TaskOutcome};
use super::workspace::Workspace;
use crate::core::Core;
use crate::dictionaries::PreparedDictionary;
use crate::table::WINDOW;
use crate::watch::LANES;

/// The clusters that a reader caches. The maintainer's reader also compares pages of two clusters, for merging.
const OWN_CLUSTERS: usize = 2;
const ASSISTANT_CLUSTERS: usize = 1;

pub struct Scratch {
    /// The maintainer's own workspace.
    pub own: Workspace,
    dictionary: Arc<RwLock<PreparedDictionary>>,
    assistants: Vec<Assistant>,
    /// How many of the assistants may be used now.
    pub idle_cpus: usize,
    most_effort: Effort,
}

impl Scratch {
    pub fn new(is_locked: bool) -> io::Result<Self> {
        let most_effort = Self::most_effort(is_locked);
        Ok(Self {
            own: Workspace::new(CompressorInput::Cluster(most_effort), OWN_CLUSTERS)?,
            dictionary: Arc::new(PreparedDictionary::new(most_effort)?.into()),
            assistants: Vec::new(),
            idle_cpus: 0,
            most_effort,
        })
    }

    /// The size of the scratch memory in bytes, when all of it is resident.
    pub fn bytes(is_locked: bool) -> usize {
        let most = Self::most_effort(is_locked);
        Workspace::bytes(CompressorInput::Cluster(most), OWN_CLUSTERS)
            + EncodingDictionary::bytes(most)
    }

    /// The size of one assistant's scratch memory in bytes, when all of it is resident.
    pub fn assistant_bytes(is_locked: bool) -> usize {
        Workspace::bytes(
            CompressorInput::Cluster(Self::most_effort(is_locked)),
            ASSISTANT_CLUSTERS,
        )
    }

    pub fn add_assistant(&mut self, core: Arc<Core>) -> io::Result<Assistant> {
        let workspace = Workspace::new(
            CompressorInput::Cluster(self.most_effort),
            ASSISTANT_CLUSTERS,
        )?;
        let assistant = Assistant::new(core, workspace, self.dictionary.clone());
        self.assistants.push(assistant.clone());
        Ok(assistant)
    }

    /// The number of threads that may work now, the maintainer included.
    pub fn threads(&self) -> usize {
        1 + self
            .assistants
            .len()
            .min(self.idle_cpus)
            .min(MOST_ASSISTANTS)
    }

    /// The highest effort to reserve memory for. In a process with locked memory, the tables for `Densest`
    /// would take more RAM than that effort saves.
    fn most_effort(is_locked: bool) -> Effort {
        if is_locked {
            Effort::Thorough
        } else {
            Effort::Densest
        }
    }

    /// Does one step of a walk over the slot table, and advances `next`, its next page. Each thread gets one
    /// window for which `task_for` has a task. `None` at the end of the walk.
    pub fn walk(
        &mut self,
        core: &Core,
        next: &mut u32,
        effort: Effort,
        mut task_for: impl FnMut(u32) -> Option<Task>,
    ) -> Option<TaskOutcome> {
        let start = core.table.next_window(*next)?;
        *next = start + WINDOW;
        let mut outcome = TaskOutcome {
            work: 1,
            ..TaskOutcome::default()
        };
        let Some(own) = task_for(start) else {
            return Some(outcome);
        };
        self.prepare(core, effort);
        let mut posted = 0;
        // Two threads in one lane would cancel each other's watches.
        while posted + 1 < self.threads()
            && let Some(first) = core.table.next_window(*next)
            && first - start < LANES * WINDOW
        {
            *next = first + WINDOW;
            outcome.work += 1;
            if let Some(task) = task_for(first) {
                self.assistants[posted].post(task);
                posted += 1;
            }
        }
        outcome.add(own.run(
            core,
            &mut self.own,
            self.dictionary.read().unpoisoned().get(),
        ));
        for assistant in &self.assistants[..posted] {
            outcome.add(assistant.collect());
        }
        Some(outcome)
    }

    /// Encodes page 0 of the maintainer's workspace as an object of its own.
    pub fn encode_page(&mut self, core: &Core, effort: Effort) -> Object<'_> {
        self.prepare(core, effort);
        let Workspace {
            encoder, buffer, ..
        } = &mut self.own;
        encoder.encode_page(
            &buffer.as_chunks().0[0],
            self.dictionary.read().unpoisoned().get(),
        )
    }

    /// Prepares the current dictionary for `effort`. No assistant may have a task meanwhile.
    fn prepare(&mut self, core: &Core, effort: Effort) {
        let mut dictionary = self.dictionary.write().unpoisoned();
        dictionary.prepare(&core.dictionaries, effort.min(self.most_effort));
    }

    pub fn drop_old_dictionary(&mut self, core: &Core) {
        let mut dictionary = self.dictionary.write().unpoisoned();
        if dictionary.is_outdated(&core.dictionaries) {
            dictionary.release();
        }
    }

    pub fn release(&mut self) {
        self.own.release();
        self.assistants.iter().for_each(Assistant::release);
        self.dictionary.write().unpoisoned().release();
    }
}
