use expiry_core::Timer;
use futures_util::future::join_all;

use crate::support::{HOUR, assert_mentions, connect};

/// For session mode, point `EXPIRY_TEST_POSTGRES_URL` at the pooler and run `postgres::conformance`.
#[tokio::test]
#[ignore = "needs EXPIRY_TEST_PGBOUNCER_URL: a PgBouncer older than 1.21, in transaction mode"]
async fn error_names_pooler_without_prepared_statement_support() {
    let url = expiry_testkit::url("PGBOUNCER");
    let client = async |_| connect(&url).await?.schedule(Timer::after("a", HOUR)).await;
    let errors: Vec<_> = join_all((0..8).map(client)).await.into_iter().filter_map(Result::err).collect();
    assert!(!errors.is_empty());
    for error in errors {
        assert_mentions(&error, "PgBouncer 1.21");
        assert!(error.is_permanent());
    }
}
