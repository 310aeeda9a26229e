use expiry_core::{ExpiryScheduler, Severity};
use futures_util::future::join_all;

use super::{Fixture, SCHEME, execute_sql};
use crate::support::{build_overdue_timer, describe_findings};

#[tokio::test]
async fn concurrent_diagnoses_pass_and_leave_timers_unchanged() {
    let fixture = Fixture::open().await;
    fixture.timers.schedule(build_overdue_timer("due")).await.unwrap();
    let before = fixture.timers.get("due").await.unwrap();
    for problems in join_all((0..3).map(|_| describe_findings(&*fixture.timers, Severity::Problem))).await {
        assert_eq!(problems, "");
    }
    assert_eq!((fixture.count_rows("expiry_timers").await, fixture.count_rows("expiry_queues").await), (1, 1));
    assert_eq!(fixture.timers.get("due").await.unwrap(), before);
}

#[tokio::test]
async fn diagnose_reports_trigger_that_rejects_writes() {
    for event in ["INSERT", "UPDATE", "DELETE"] {
        let fixture = Fixture::open().await;
        let (function, action) = match SCHEME {
            "sqlite" => ("", "BEGIN SELECT raise(ABORT, 'audit failed'); END"),
            "mysql" => ("", "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT = 'audit failed'"),
            _ => (
                "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'audit failed'; END $$;",
                "EXECUTE FUNCTION audit()",
            ),
        };
        execute_sql(
            &fixture.pool,
            format!("{function} CREATE TRIGGER audit BEFORE {event} ON expiry_timers FOR EACH ROW {action}"),
        )
        .await;
        let problems = describe_findings(&*fixture.timers, Severity::Problem).await;
        assert!(problems.contains("audit failed"), "{event}: {problems:?}");
    }
}
