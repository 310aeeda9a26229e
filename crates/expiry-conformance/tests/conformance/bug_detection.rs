//! Tests that the suite detects bugs: each injected bug fails a case that passes without it.

use std::panic::AssertUnwindSafe;

use expiry_conformance::Case;
use futures_util::FutureExt;

use crate::store::{Faults, InjectedBug, Server};
use crate::{BATCHING, ms};

/// Runs `case` and returns its panic message, if it fails.
async fn get_failure_message(case: &str, bug: Option<InjectedBug>) -> Option<String> {
    let server = Server::new(1, Faults { latency: ms(1), ..Faults::default() }, bug);
    let check =
        Case::from_name(case).run_async(async move |queue| Ok(Server::connect(&server, queue, BATCHING)), async |_| {});
    let panic = AssertUnwindSafe(check).catch_unwind().await.err()?;
    Some(*panic.downcast().expect("the panic payload should be a String"))
}

macro_rules! bug_detection_tests {
    ($($test:ident: $bug:ident, $case:literal, $message:literal;)*) => {
        // On paused time, the timeout for a lost timer elapses immediately.
        $(#[tokio::test(start_paused = true)]
        async fn $test() {
            assert_eq!(get_failure_message($case, None).await, None);
            let message = get_failure_message($case, Some(InjectedBug::$bug)).await.expect("the case should fail");
            assert!(message.contains($message), "the case failed with an unexpected message: {message}");
        })*
    };
}

bug_detection_tests! {
    suite_detects_early_firing: FiresEarly,
        "timing::no_handler_starts_before_its_deadline", "started early";
    suite_detects_missing_notification: NeverNotifies,
        "timing::idle_worker_wakes_for_a_new_timer", "consecutive timers";
    suite_detects_lost_timer: LosesTimers,
        "delivery::two_workers_deliver_each_timer_once", "got 990 runs";
    suite_detects_ignored_lease: IgnoresLeases,
        "delivery::timer_with_expired_lease_is_claimed_again", "expected no due timers";
    suite_detects_delivery_of_prevented_timer: CancelKeepsTimer,
        "cancel::timer_cancelled_after_a_long_wait_never_fires", "although it was cancelled";
    suite_detects_prevented_result_for_late_cancel: LateCancelReturnsPrevented,
        "cancel::cancel_of_previously_claimed_timer_returns_too_late", "left: Prevented";
    suite_detects_ignored_replacement: ReplacementKeepsOldTimer,
        "replace::schedule_with_existing_key_replaces_deadline_and_payload", "postponed";
    suite_detects_accepted_stale_token: AcceptsStaleTokens,
        "fencing::settle_after_second_claim_returns_stale", "stale token";
    suite_detects_unlimited_poison_timer_retries: OmitsLeaseExpiries,
        "fencing::poison_timer_becomes_dead_and_other_timers_complete", "crashes";
    suite_detects_newest_first_claims: ClaimsNewestFirst,
        "blocking::oldest_timers_are_claimed_first", "order of claims";
    suite_detects_case_folded_keys: FoldsCase,
        "input::keys_round_trip_unchanged", "Replaced";
    model_detects_accepted_stale_token: AcceptsStaleTokens,
        "model::single_calls_match_the_transitions", "model's";
    model_detects_incorrect_write_result: LateCancelReturnsPrevented,
        "model::batches_match_the_transitions", "model's";
    model_detects_incorrect_record: ReplacementKeepsOldTimer,
        "model::concurrent_calls_match_the_transitions", "model's";
}
