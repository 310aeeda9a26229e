//! Reads which migrations a database has, and applies the missing ones.

use expiry_core::backend::{CallDeadline, Caller};
use expiry_core::{Error, ErrorReason, MigrationReport, Result};

use crate::database::Database;
use crate::dialect::{Dialect, ReadQuery};
use crate::driver::Statement;
use crate::schema::SCHEMA_VERSION;
use crate::session::Session;

const MIGRATE_FIX: &str = "run `expiry migrate` as a role with DDL privileges, or the SQL that `expiry schema` prints";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SchemaState {
    /// The number of the last migration that is fully applied; 0 if there are no tables. It may exceed
    /// [`get_latest_version`], because a later release's migrations only add.
    Migrated(u32),
    /// `expiry_schema` holds this version instead of [`SCHEMA_VERSION`].
    Incompatible(i64),
}

pub const fn get_latest_version<D: Dialect>() -> u32 {
    D::SCRIPTS.migrations.len() as u32
}

pub async fn read_state<D: Dialect>(session: &mut Session<'_, D>) -> sqlx::Result<SchemaState> {
    match read_max_version(session, "expiry_schema").await? {
        None => return Ok(SchemaState::Migrated(0)),
        Some(version) if version != i64::from(SCHEMA_VERSION) => return Ok(SchemaState::Incompatible(version)),
        Some(_) => {}
    }
    let recorded = read_max_version(session, "expiry_migrations").await?;
    let recorded = recorded.and_then(|version| u32::try_from(version).ok()).unwrap_or(1);
    Ok(SchemaState::Migrated(recorded.min(D::read_intact_version(session).await?)))
}

async fn read_max_version<D: Dialect>(session: &mut Session<'_, D>, table: &str) -> sqlx::Result<Option<i64>> {
    match session.read_int(D::build_read_sql(session.queue, ReadQuery::CountTables { name: table })).await? {
        None | Some(0) => Ok(None),
        Some(_) => {
            session.read_int(format!("{}SELECT max(version) FROM {table}", session.database.sql.read_prefix)).await
        }
    }
}

/// Fails unless the schema is current, after applying missing migrations if the settings allow it.
pub async fn ensure_current<D: Dialect>(database: &Database<D>, deadline: CallDeadline) -> Result<()> {
    let version = read_version(database, deadline).await?;
    let (location, latest, settings) = (database.location(), get_latest_version::<D>(), database.settings);
    match version {
        _ if version >= latest => Ok(()),
        _ if settings.migrate && (settings.create || version > 0) => migrate_schema(database, deadline).await.map(drop),
        0 => Err(Error::migration_required(format_args!(
            "{location} has no expiry tables; check the URL, or to create them {MIGRATE_FIX}"
        ))),
        _ => Err(Error::migration_required(format_args!(
            "{location} lacks all or part of migration {} of expiry's schema; {MIGRATE_FIX}",
            version + 1
        ))),
    }
}

async fn read_version<D: Dialect>(database: &Database<D>, deadline: CallDeadline) -> Result<u32> {
    let mut session = Session::open(database, Caller::Application, 0, deadline).await?;
    let result = read_state(&mut session).await;
    check_compatible(database, session.finish_call(result).await?)
}

fn check_compatible<D: Dialect>(database: &Database<D>, state: SchemaState) -> Result<u32> {
    match state {
        SchemaState::Migrated(version) => Ok(version),
        SchemaState::Incompatible(version) => Err(Error::unsupported(format_args!(
            "{} has version {version} of expiry's schema, and this library knows only version {SCHEMA_VERSION}; \
             upgrade expiry",
            database.location()
        ))),
    }
}

/// Applies the missing migrations and repeats the grants.
pub async fn migrate_schema<D: Dialect>(database: &Database<D>, deadline: CallDeadline) -> Result<MigrationReport> {
    let mut session = Session::open(database, Caller::Application, 0, deadline).await?;
    let result = apply_migrations(&mut session).await;
    let previous_state = session.finish_call(result).await.map_err(|error| match error.is_access_denied() {
        true => error
            .with_context(format_args!("cannot migrate expiry's schema; {MIGRATE_FIX}"))
            .with_reason(ErrorReason::MigrationRequired),
        false => error.with_context("cannot migrate expiry's schema"),
    })?;
    let previous_version = check_compatible(database, previous_state)?;
    Ok(MigrationReport::new(previous_version, previous_version.max(get_latest_version::<D>())))
}

/// Returns the state that it found under the migration lock. A process that is killed here rolls back.
async fn apply_migrations<D: Dialect>(session: &mut Session<'_, D>) -> sqlx::Result<SchemaState> {
    let mut transaction = session.begin_migration().await?;
    let state = read_state(&mut transaction).await?;
    if let SchemaState::Migrated(version) = state {
        let scripts = D::SCRIPTS.migrations.iter().skip(version as usize).chain([&D::SCRIPTS.grants]);
        for script in scripts.filter(|script| !script.is_empty()) {
            transaction.run_statement(&Statement::new(*script)).await?;
        }
    }
    transaction.commit(Statement::default()).await?;
    Ok(state)
}
