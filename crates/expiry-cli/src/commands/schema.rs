//! `schema`.

use anyhow::Result;
use expiry_core::backend::StoreUrl;

use crate::CommandStatus;
use crate::args::GlobalOptions;
use crate::output::Output;

pub fn run_schema(global: &GlobalOptions, output: &mut Output) -> Result<CommandStatus> {
    let sql = schema(StoreUrl::parse(&global.url)?.scheme())?;
    match output.is_json {
        true => output.write_json([serde_json::json!({ "sql": sql })])?,
        false => output.write(sql)?,
    }
    Ok(CommandStatus::Done)
}

cfg_select! {
    any(feature = "sqlite", feature = "postgres", feature = "mysql") => {
        use expiry::sql::schema;
    }
    _ => {
        fn schema(_scheme: &str) -> Result<&'static str> {
            anyhow::bail!("this build has no SQL backend; turn on the `sqlite`, `postgres` or `mysql` feature")
        }
    }
}
