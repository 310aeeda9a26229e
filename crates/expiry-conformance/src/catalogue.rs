//! The list of all cases, and the macro that generates a test for each.

use std::rc::Rc;
use std::sync::Arc;

use expiry_core::{ExpiryScheduler, Result};
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use crate::cases;
use crate::fixture::{Fixture, QueueFactory};

/// A test of one guarantee of the contract.
#[derive(Clone, Copy, Debug)]
pub struct Case {
    /// The group and name, such as `cancel::prevented_timer_never_fires`.
    pub name: &'static str,
    body: for<'a> fn(&'a Fixture) -> LocalBoxFuture<'a, Result<()>>,
}

impl Case {
    /// Returns the case with this [`name`](Self::name).
    ///
    /// # Panics
    /// If no case has this `name`.
    pub fn from_name(name: &str) -> Self {
        *CASES.iter().find(|case| case.name == name).unwrap_or_else(|| panic!("no case is named {name:?}"))
    }

    /// Runs the case on a new queue from `open`, then calls `remove` for each queue that it used.
    ///
    /// # Panics
    /// If the backend violates the guarantee.
    pub async fn run_async(
        self,
        open: impl AsyncFn(&str) -> Result<Arc<dyn ExpiryScheduler>> + 'static,
        remove: impl AsyncFn(&str),
    ) {
        let open = Rc::new(open);
        let factory = QueueFactory::new(move |name| {
            let open = open.clone();
            async move { open(&name).await }.boxed_local()
        });
        factory.run_case(self.body, remove).await;
    }

    /// Blocks on [`run_async`](Self::run_async) in a new runtime.
    pub fn run(
        self,
        open: impl AsyncFn(&str) -> Result<Arc<dyn ExpiryScheduler>> + 'static,
        remove: impl AsyncFn(&str),
    ) {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
        runtime.expect("a runtime should start").block_on(self.run_async(open, remove));
    }
}

// `$d` is a dollar sign, which the inner macro needs for its own variables.
macro_rules! catalogue {
    ($d:tt $($group:ident { $($case:ident)* })*) => {
        /// Every case of the suite.
        pub const CASES: &[Case] = &[$($(Case {
            name: concat!(stringify!($group), "::", stringify!($case)),
            body: |fixture| cases::$group::$case(fixture).boxed_local(),
        },)*)*];

        /// Generates a module with one `#[test]` for each of [`CASES`].
        ///
        /// `conformance_tests!(module, open)` or `conformance_tests!(module, open, remove)`, with the arguments of [`Case::run_async`]. See the
        /// [crate's documentation](crate) for an example.
        #[macro_export]
        macro_rules! conformance_tests {
            ($d module:ident, $d open:expr $d(,)?) => {
                ::expiry_conformance::conformance_tests!($d module, $d open, async |_| {});
            };
            ($d module:ident, $d open:expr, $d remove:expr $d(,)?) => {
                mod $d module {
                    #[allow(unused_imports)]
                    use super::*;

                    fn run_case(name: &str) {
                        ::expiry_conformance::Case::from_name(name).run($d open, $d remove);
                    }

                    $(mod $group {
                        $(#[test]
                        fn $case() {
                            super::run_case(concat!(stringify!($group), "::", stringify!($case)));
                        })*
                    })*
                }
            };
        }
    };
}

catalogue! { $
    timing {
        no_handler_starts_before_its_deadline
        past_deadline_fires_immediately_and_once
        idle_worker_wakes_for_a_new_timer
        stale_reminder_is_discarded_and_counted
    }
    delivery {
        two_workers_deliver_each_timer_once
        timers_due_before_the_first_worker_are_delivered
        restart_keeps_timers_and_cancels
        failure_is_retried_after_its_backoff
        timer_with_exhausted_attempts_stays_dead_until_retried
        snooze_keeps_attempt_and_again_resets_it
        timer_with_expired_lease_is_claimed_again
        release_does_not_count_attempt
    }
    cancel {
        prevented_timer_never_fires
        cancel_result_matches_delivery_when_racing_deadline
        timer_cancelled_after_a_long_wait_never_fires
        cancel_of_running_timer_returns_too_late_and_prevents_next_claim
        cancel_of_previously_claimed_timer_returns_too_late
        cancel_of_finished_timer_does_not_affect_later_timers
        repeated_schedule_and_cancel_leaves_queue_empty
    }
    replace {
        schedule_with_existing_key_replaces_deadline_and_payload
        concurrent_replacements_leave_one_timer
        handler_can_schedule_its_own_key
        replacement_is_unchanged_by_any_outcome_of_earlier_claim
        replacement_is_not_claimed_until_earlier_lease_ends
        schedule_replaces_dead_timer_unless_keep_existing
        keep_existing_leaves_existing_timer_unchanged
        cancel_during_handler_overrides_again
        reschedule_moves_only_unclaimed_timers
        batch_applies_writes_to_same_key_in_order
    }
    fencing {
        settle_after_second_claim_returns_stale
        settle_with_already_settled_token_returns_stale
        extended_lease_prevents_second_claim
        concurrent_claims_never_share_a_timer
        poison_timer_becomes_dead_and_other_timers_complete
    }
    blocking {
        slow_failing_and_future_timers_do_not_delay_others
        oldest_timers_are_claimed_first
        queues_are_independent
        backlog_stays_in_store_and_does_not_block_other_queues
    }
    input {
        keys_round_trip_unchanged
        payloads_round_trip_unchanged
        schedule_accepts_deadlines_up_to_year_9999
        schedule_rejects_invalid_timer_and_writes_nothing
        every_call_rejects_invalid_key
        invalid_claim_or_settlement_changes_nothing
        queue_rejects_invalid_names_and_accepts_maximum_length
        settle_accepts_any_error_text_and_backoff
        history_round_trips_through_schedule_and_list
    }
    errors {
        capabilities_match_behavior
        close_fails_later_calls_on_that_handle_only
        close_finishes_accepted_calls
        dropped_calls_leave_the_handle_usable
        debug_output_omits_payload
    }
    inspect {
        get_and_stats_reflect_each_timer_state
        remaining_time_counts_down_to_zero
        list_returns_every_match_across_pages
    }
    worker {
        graceful_stop_releases_unstarted_timers
        only_failed_timers_of_a_batch_are_retried
        slow_handlers_keep_their_leases
        worker_continues_after_running_timer_is_cancelled
        close_records_outcomes_of_running_handlers
        handler_is_notified_of_cancel_and_replacement
        one_worker_serves_several_queues
    }
    model {
        single_calls_match_the_transitions
        batches_match_the_transitions
        concurrent_calls_match_the_transitions
    }
}
