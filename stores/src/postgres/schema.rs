//! The table: its name, its format, and setting it up.

use std::fmt;

use tokio_postgres::Client;
use tokio_postgres::types::Type;

use super::Error;

/// The table's comment is this and the format's number.
const LABEL: &str = "Steadfast dedup records, format ";
const FORMAT: u32 = 1;

/// A name that is quoted, and so safe in SQL.
#[derive(Clone)]
pub(super) struct Table(String);

impl Default for Table {
    fn default() -> Self {
        Self(r#""steadfast_dedup""#.into())
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Table {
    pub fn parse(name: &str) -> Result<Self, String> {
        // The server would cut a longer name short.
        let is_valid = |part: &str| {
            (1..=63).contains(&part.len()) && part.bytes().all(|it| it.is_ascii_alphanumeric() || b"_-".contains(&it))
        };
        if name.split('.').count() > 2 || !name.split('.').all(is_valid) {
            return Err(format!("is {name:?}; write `table` or `schema.table`, each 1 to 63 letters, digits, _ or -"));
        }
        Ok(Self(format!("\"{}\"", name.replace('.', "\".\""))))
    }

    pub fn schema(&self) -> String {
        format!(
            "CREATE TABLE {self} (
    key uuid PRIMARY KEY,
    token bigint NOT NULL,
    expires timestamptz NOT NULL,
    done boolean NOT NULL,
    result bytea
);
CREATE INDEX ON {self} (expires);
COMMENT ON TABLE {self} IS '{LABEL}{FORMAT}';
"
        )
    }

    pub async fn set_up(&self, client: &Client, may_create: bool) -> Result<(), Error> {
        if self.exists(client).await? {
            return Ok(());
        }
        let remedy = "run the SQL of `Postgres::schema`";
        if !may_create {
            return Err(Error::new(format!("the table {self} does not exist; {remedy}")));
        }
        // It is one transaction. Of replicas that race, the losers wait for the winner and then fail.
        match client.batch_execute(&self.schema()).await.map_err(Error::from) {
            Err(error) if !self.exists(client).await? => {
                Err(Error::new(format!("the table {self} could not be created: {error}; {remedy} as an owner")))
            }
            _ => Ok(()),
        }
    }

    /// Fails if it is not ours to use.
    async fn exists(&self, client: &Client) -> Result<bool, Error> {
        let sql = "SELECT obj_description(oid, 'pg_class') FROM pg_class WHERE oid = to_regclass($1)";
        let Some(row) = client.query_typed_opt(sql, &[(&self.0, Type::TEXT)]).await? else { return Ok(false) };
        let comment: Option<&str> = row.try_get(0)?;
        match comment.and_then(|comment| comment.strip_prefix(LABEL)?.parse::<u32>().ok()) {
            Some(FORMAT) => Ok(true),
            Some(format) => Err(Error::new(format!(
                "the table {self} has format {format}, and this version knows only {FORMAT}; upgrade Steadfast"
            ))),
            None => Err(Error::new(format!(
                "the table {self} is not marked as Steadfast's; choose another name, or restore the comment that \
                 `Postgres::schema` gives it"
            ))),
        }
    }
}
