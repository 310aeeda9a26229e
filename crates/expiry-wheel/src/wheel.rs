use std::collections::BTreeSet;

use expiry_core::backend::{DeadlineIndex, Head, Millis, SlotId};

use crate::level::{LEVEL_BITS, Level};
use crate::nodes::Nodes;

/// Eight levels of six bits cover deadlines beyond the year 9999.
const LEVEL_COUNT: usize = 8;
/// The level stored for a timer that is in `Wheel::overdue`.
const OVERDUE_LEVEL: usize = LEVEL_COUNT;
/// The maximum number of timers that one call cascades to a lower level.
const CASCADE_BATCH_SIZE: usize = 128;

/// A hierarchical timing wheel that cascades each slot incrementally, before the cursor reaches it.
///
/// Slots are 1 ms wide on level 0, 64 ms on level 1, 4,096 ms on level 2, and so on. With the cursor at 0, a timer due
/// at 10,000 goes to level 2, in the slot for 8,192 to 12,287. A classic wheel empties that slot into level 1 when the
/// cursor reaches 8,192, which blocks all other calls. Here each level covers two slots of the level above, so the slot
/// can be emptied in small batches from 4,096 on. The timer is then in level 1's slot for 9,984 to 10,047, moves to
/// level 0 from 9,920 on, and is due at exactly 10,000.
#[derive(Debug)]
pub struct Wheel {
    /// No timer in `levels` is due before this time. It never decreases.
    cursor: u64,
    levels: [Level; LEVEL_COUNT],
    /// Timers inserted with a deadline before `cursor`: it was in the past, or the clock was set back.
    overdue: BTreeSet<(Millis, SlotId)>,
    nodes: Nodes,
    len: usize,
}

impl Wheel {
    /// Inserts `id` into the lowest level whose range covers `due`.
    #[inline]
    fn insert_into_level(&mut self, id: SlotId, due: Millis) {
        let covers_deadline = |level: &usize| {
            let shift = (level + 1) * LEVEL_BITS;
            (due.0 >> shift) - (self.cursor >> shift) <= 1
        };
        let level = (0..LEVEL_COUNT - 1).find(covers_deadline).unwrap_or(LEVEL_COUNT - 1);
        self.nodes.init_node(id, due, level);
        self.levels[level].push(&mut self.nodes, id, due);
    }

    /// The start time and level index of the earliest slot above level 0. Only the first occupied slot of each level is
    /// considered, and only if `is_eligible` accepts it.
    #[inline]
    fn find_earliest_upper_slot(&self, is_eligible: impl Fn(&Level, u64) -> bool) -> Option<(u64, usize)> {
        let get_slot_start = |level_index: usize| {
            let level = &self.levels[level_index];
            level
                .find_earliest_slot(self.cursor)
                .filter(|slot| is_eligible(level, slot.start))
                .map(|slot| (slot.start, level_index))
        };
        (1..LEVEL_COUNT).filter_map(get_slot_start).min()
    }

    /// Moves up to `CASCADE_BATCH_SIZE` timers to lower levels from the slot of `level` that begins at `start`.
    fn cascade_slot(&mut self, level: usize, start: u64) {
        for _ in 0..CASCADE_BATCH_SIZE {
            let Some(slot) = self.levels[level].find_earliest_slot(self.cursor).filter(|slot| slot.start == start)
            else {
                return;
            };
            self.levels[level].remove(&mut self.nodes, slot.first);
            self.insert_into_level(slot.first, self.nodes.get_deadline(slot.first));
        }
    }

    /// The next time at which a timer is due or a slot can be cascaded.
    fn find_next_event_time(&self) -> Option<Millis> {
        let get_event_time = |(level_index, level): (usize, &Level)| {
            let lead_time = if level_index == 0 { 0 } else { level.width() };
            level.find_earliest_slot(self.cursor).map(|slot| Millis(slot.start.saturating_sub(lead_time)))
        };
        self.levels.iter().enumerate().filter_map(get_event_time).min()
    }
}

impl DeadlineIndex for Wheel {
    fn new(now: Millis) -> Self {
        let (levels, overdue, nodes) = (std::array::from_fn(Level::new), BTreeSet::new(), Nodes::default());
        Self { cursor: now.0, levels, overdue, nodes, len: 0 }
    }

    #[inline]
    fn insert(&mut self, id: SlotId, due: Millis) {
        self.len += 1;
        if due.0 < self.cursor {
            self.nodes.init_node(id, due, OVERDUE_LEVEL);
            self.overdue.insert((due, id));
        } else {
            self.insert_into_level(id, due);
        }
    }

    #[inline]
    fn remove(&mut self, id: SlotId) {
        match self.nodes.get_level(id) {
            OVERDUE_LEVEL => drop(self.overdue.remove(&(self.nodes.get_deadline(id), id))),
            level => self.levels[level].remove(&mut self.nodes, id),
        }
        self.len -= 1;
        if self.len == 0 && self.nodes.len() > 1024 {
            self.nodes = Nodes::default();
        }
    }

    #[inline]
    fn due_time(&self, id: SlotId) -> Millis {
        self.nodes.get_deadline(id)
    }

    #[inline]
    fn find_head(&mut self, now: Millis) -> Head {
        if let Some(&(due, id)) = self.overdue.first() {
            return if due <= now { Head::Due(id, due) } else { Head::NotBefore(due) };
        }
        let lowest_slot = self.levels[0].find_earliest_slot(self.cursor);
        // Fast path for a burst: no timer in `levels` is due before `cursor`, so one due at `cursor` is the earliest.
        if let Some(slot) = lowest_slot.filter(|slot| slot.start == self.cursor && slot.start <= now.0) {
            return Head::Due(slot.first, Millis(slot.start));
        }

        let upper_slot = self.find_earliest_upper_slot(|_, _| true);
        let limit = upper_slot.map_or(now.0, |(start, _)| start.min(now.0));
        if let Some(slot) = lowest_slot.filter(|slot| slot.start <= limit) {
            self.cursor = slot.start;
            return Head::Due(slot.first, Millis(slot.start));
        }
        self.cursor = self.cursor.max(limit);

        let cursor = self.cursor;
        if let Some((start, level)) = self.find_earliest_upper_slot(|level, start| start <= cursor + level.width()) {
            self.cascade_slot(level, start);
            if start <= now.0 {
                return Head::Busy;
            }
        }
        self.find_next_event_time().map_or(Head::Empty, Head::NotBefore)
    }
}
