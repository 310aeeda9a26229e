//! A private broker that demands TLS and an ACL login.

use expiry_core::{ErrorKind, Outcome, Settled, Severity, Timer};
use expiry_testkit::{Certificates, Kind, Server};

use crate::support::*;

const PROVIDERS: &str = "org.apache.rocketmq.auth";

fn start_secured_broker(certificates: &Certificates) -> Server {
    let authentication = format!("{PROVIDERS}.authentication.provider.LocalAuthenticationMetadataProvider");
    let authorization = format!("{PROVIDERS}.authorization.provider.LocalAuthorizationMetadataProvider");
    let broker = Server::builder(Kind::RocketMq)
        .set("authenticationEnabled", true)
        .set("authenticationMetadataProvider", authentication)
        .set("authorizationEnabled", true)
        .set("authorizationMetadataProvider", authorization)
        .set("initAuthenticationUser", r#"{"username":"admin","password":"p@ss/word"}"#)
        .set("timerMaxDelaySec", 60)
        .file("conf/tools.yml", "accessKey: admin\nsecretKey: p@ss/word\n");
    start_broker(certificates.configure_server_tls(broker))
}

#[tokio::test]
async fn tls_broker_accepts_valid_login_and_rejects_others() {
    let certificates = Certificates::generate().unwrap();
    let broker = start_secured_broker(&certificates);
    let as_user = |login: &str| broker.url().replace("://", &format!("://{login}"));
    let tls = format!("{LONG_TIMEOUT_OPTION}&tls_ca={}", certificates.ca_path().display());

    let admin = open(&as_user("admin:p%40ss%2Fword@"), "orders", &tls).await.unwrap();
    assert!(admin.diagnose().await.unwrap().iter().any(|finding| finding.check == "persistence"));

    for login in ["", "admin:hunter2@", "nobody:hunter2@"] {
        let error = open(&as_user(login), "orders", &tls).await.unwrap_err();
        println!("{error}");
        let text = error.to_string();
        assert!(error.is_access_denied() && text.contains("check the login") && !text.contains("hunter2"), "{text}");
    }
    let untrusted = Certificates::generate().unwrap();
    for options in [
        format!("{LONG_TIMEOUT_OPTION}&tls_ca={}", untrusted.ca_path().display()),
        format!("{tls}&tls_server_name=mq.invalid"),
    ] {
        let error = open(&as_user("admin:p%40ss%2Fword@"), "orders", &options).await.unwrap_err();
        assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains("certificate"), "{error}");
    }

    // A user who may only send and receive, and so sees neither the settings nor the limit on delays.
    let address = broker.address();
    // An attempt that timed out may have created it.
    let is_created = |printed: &str| printed.contains("success") || printed.contains("The user is existed");
    run_mqadmin(&broker, &["createUser", "-b", &address, "-u", "shop", "-p", "shop-secret"], is_created).await;
    let grant = ["-s", "User:shop", "-r", "Topic:expiry-orders,Group:expiry", "-a", "Pub,Sub", "-d", "Allow"];
    run_mqadmin(&broker, &[&["createAcl", "-b", &address][..], &grant].concat(), |printed| printed.contains("success"))
        .await;
    let shop =
        open(&as_user("shop:shop-secret@"), "orders", &format!("{tls}&tls_server_name=localhost")).await.unwrap();
    let findings = shop.diagnose().await.unwrap();
    assert_eq!((findings[0].check, findings[0].severity), ("settings", Severity::Warning));
    let problems = findings.iter().filter(|finding| finding.severity == Severity::Problem);
    assert_eq!(Vec::from_iter(problems.map(|finding| finding.check)), ["dead timers"], "{findings:?}");
    assert!(shop.queue("other").await.unwrap_err().to_string().contains("mqadmin updateTopic"));

    shop.schedule(Timer::after("past the limit", from_secs(3600))).await.unwrap();
    let keys = ["order:1", "订单:2", "order:3"];
    shop.schedule_many(keys.map(|key| Timer::after(key, from_secs(3))).into()).await.unwrap();
    let first = claim_next_timer(&shop, from_secs(3)).await;
    for outcome in [Outcome::Extend(from_secs(30)), Outcome::Snooze(from_secs(1).into())] {
        assert_eq!(settle_claim(&shop, &first, outcome).await, Settled::Applied);
    }
    let mut worker = RunningWorker::start_worker(&shop);
    worker.expect_all(keys.map(String::from).into()).await;
    worker.expect_none_for(REDELIVERY_WINDOW).await;
}
