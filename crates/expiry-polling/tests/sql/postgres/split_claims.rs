//! A backlog is claimed on two connections, either of which can fail.

use expiry_core::ExpiryScheduler;

use super::all_databases::{Fixture, execute_sql};
use crate::support::{claim_timers, from_millis, schedule_orders};

#[tokio::test]
async fn failure_of_one_connection_neither_drops_nor_releases_timers_of_other() {
    // A definite failure, and one whose outcome is unknown.
    for failure in ["RAISE 'injected'", "PERFORM pg_terminate_backend(pg_backend_pid()), pg_sleep(60)"] {
        let fixture = Fixture::open().await;
        schedule_orders(&*fixture.timers, 4000, from_millis(0)).await;
        tokio::time::sleep(from_millis(5)).await;
        let mut claims = claim_timers(&*fixture.timers, 1000).await;
        // A sequence is not rolled back, so exactly one statement fails.
        let fail_once = format!(
            "CREATE SEQUENCE updates; CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS $$ \
             BEGIN IF nextval('updates') = 1 THEN {failure}; END IF; RETURN NEW; END $$; \
             CREATE TRIGGER fail_once BEFORE UPDATE ON expiry_timers FOR EACH ROW EXECUTE FUNCTION fail_once()"
        );
        execute_sql(&fixture.pool, fail_once).await;

        claims.extend(claim_timers(&*fixture.timers, 2000).await);
        assert_eq!((claims.len(), fixture.timers.stats().await.unwrap().running), (2000, 2000), "{failure}");
        while fixture.timers.stats().await.unwrap().pending > 0 {
            claims.extend(claim_timers(&*fixture.timers, 2000).await);
        }
        assert_eq!(claims.len(), 4000, "{failure}");
        assert!(claims.iter().all(|claim| claim.attempt == 1), "{failure}");
    }
}
