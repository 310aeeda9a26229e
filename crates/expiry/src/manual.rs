//! Compiles the snippets of the manual as tests.

macro_rules! include_pages {
    ($($page:ident: $path:literal,)+) => {
        $(#[doc = include_str!(concat!("../../../", $path))] mod $page {})+
    };
}

include_pages! {
    readme: "README.md",
    readme_zh_cn: "README.zh-CN.md",
    in_process: "docs/in-process.md",
    kafka: "docs/kafka.md",
    operations: "docs/operations.md",
    redis: "docs/redis.md",
    rocketmq: "docs/rocketmq.md",
    scheduling: "docs/scheduling.md",
    sql: "docs/sql.md",
    sweep: "docs/sweep.md",
    testing: "docs/testing.md",
    worker: "docs/worker.md",
}
