//! A model of one table, which makes up valid migrations and writes for it.
//!
//! The key is `id` or `code`, which are both unique. The other columns take their names from a short list, so a column
//! often gets a name that another has had. A protected column is created as `ssn` or `email`, and holds the marker.

use fastrand::Rng;

use super::MARKER;

const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
/// Each partition holds this many consecutive ids.
const PARTITION_IDS: u32 = 1000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Protected,
    Text,
    Number,
    Enum,
}

#[derive(Clone)]
struct Column {
    name: String,
    kind: Kind,
    /// The column got its name in a copy that Outfall may not have read yet. It could then be a protected column of the
    /// original, so Outfall may withhold it.
    is_doubtful: bool,
}

/// Whether the connector must catch up before a migration. Outfall cannot follow a column into a copy of its table if the
/// original was altered and dropped before Outfall could read it.
#[derive(PartialEq, Eq)]
pub enum Waits {
    Before,
    Never,
}

pub struct Table {
    pub name: String,
    /// The table's first name. Its enum type and its partitions are named after it.
    family: String,
    columns: Vec<Column>,
    /// The numbers of the partitions. Empty if the table is not partitioned.
    partitions: Vec<u32>,
    /// Makes names and values unique.
    counter: u32,
    /// Whether the connector has caught up since the last migration.
    pub is_settled: bool,
    /// Whether the table has been replaced by a copy since it was last settled.
    is_unread_copy: bool,
}

impl Table {
    pub fn new(name: &str, is_partitioned: bool) -> Table {
        let columns =
            [("a", Kind::Text), ("email", Kind::Protected), ("b", Kind::Number), ("ssn", Kind::Protected)];
        Table {
            name: name.into(),
            family: name.into(),
            columns: columns
                .map(|(name, kind)| Column { name: name.into(), kind, is_doubtful: false })
                .into(),
            partitions: if is_partitioned { vec![0, 1] } else { Vec::new() },
            counter: 1,
            is_settled: true,
            is_unread_copy: false,
        }
    }

    pub fn create(&self) -> String {
        let name = &self.name;
        // A table that happened to have exactly a partitioned table's columns would inherit its protections.
        let own_column = if self.partitions.is_empty() { "" } else { ", region int" };
        let mut sql = format!(
            "CREATE TYPE {name}_mood AS ENUM ('first');
            CREATE TABLE {name} (id int PRIMARY KEY, code int NOT NULL, a text, email text, b int, ssn text{own_column})"
        );
        if !self.partitions.is_empty() {
            sql += " PARTITION BY RANGE (id)";
        }
        for number in &self.partitions {
            sql += &format!(
                "; CREATE TABLE {} PARTITION OF {name} {}",
                self.partition(*number),
                bounds(*number)
            );
        }
        sql + &format!(
            "; INSERT INTO {name} SELECT n, -n, 'x', '{MARKER}', n, '{MARKER}' FROM generate_series(1, 5) n"
        )
    }

    pub fn published_columns(&self) -> Vec<String> {
        let published =
            self.columns.iter().filter(|column| column.kind != Kind::Protected && !column.is_doubtful);
        ["id", "code"]
            .map(String::from)
            .into_iter()
            .chain(published.map(|column| column.name.clone()))
            .collect()
    }

    fn partition(&self, number: u32) -> String {
        format!("part_{}_{number}", self.family)
    }

    fn next_number(&mut self) -> u32 {
        self.counter += 1;
        self.counter
    }

    fn value(&mut self, kind: Kind, random: &mut Rng) -> String {
        let number = self.next_number();
        match kind {
            Kind::Protected => format!("'{MARKER}'"),
            _ if random.u8(..6) == 0 => "NULL".into(),
            // This value is too large, and too random, to stay in its row.
            Kind::Text if random.u8(..8) == 0 => {
                format!("(SELECT string_agg(md5(n || '{number}'), '') FROM generate_series(1, 300) n)")
            }
            Kind::Text => format!("'t{number}'"),
            Kind::Number => number.to_string(),
            Kind::Enum => format!("enum_last(NULL::{}_mood)", self.family),
        }
    }

    /// Returns an id that no row has yet, in a partition that exists.
    fn new_id(&mut self, random: &mut Rng) -> u32 {
        let partition = random.choice(&self.partitions).copied().unwrap_or(0);
        partition * PARTITION_IDS + 5 + self.next_number() % (PARTITION_IDS - 5)
    }

    fn insert(&mut self, into: &str, id: u32, random: &mut Rng) -> String {
        let mut names = String::from("id, code");
        let mut values = format!("{id}, {}", self.next_number());
        for column in self.columns.clone() {
            names += &format!(", {}", column.name);
            values += &format!(", {}", self.value(column.kind, random));
        }
        format!(
            "INSERT INTO {into} ({names}) SELECT {values} WHERE NOT EXISTS (SELECT FROM {into} WHERE id = {id})"
        )
    }

    pub fn write(&mut self, random: &mut Rng) -> String {
        let name = self.name.clone();
        let id = self.new_id(random);
        let one_row = format!("id = (SELECT id FROM {name} ORDER BY md5(id || '{id}') LIMIT 1)");
        match (random.u8(..6), random.choice(self.columns.clone())) {
            (0, _) => format!("DELETE FROM {name} WHERE {one_row}"),
            (1, _) => format!(
                "UPDATE {name} SET id = {id}, code = {} WHERE {one_row} AND {id} NOT IN (SELECT id FROM {name})",
                self.next_number()
            ),
            (2 | 3, Some(column)) => {
                format!(
                    "UPDATE {name} SET {} = {} WHERE {one_row}",
                    column.name,
                    self.value(column.kind, random)
                )
            }
            _ => self.insert(&name, id, random),
        }
    }

    pub fn migrate(&mut self, random: &mut Rng) -> (String, Waits) {
        let was_settled = std::mem::replace(&mut self.is_settled, false);
        self.is_unread_copy &= !was_settled;
        loop {
            let sql = match random.u8(..20) {
                0..=10 => self.alter_column(random),
                11..=14 if !self.partitions.is_empty() => self.alter_partitions(random),
                11 if random.bool() => {
                    return (self.swap(), if was_settled { Waits::Never } else { Waits::Before });
                }
                _ => self.alter_table(random, was_settled),
            };
            if let Some(sql) = sql {
                return (sql, Waits::Never);
            }
        }
    }

    /// Returns `None` if the migration that was drawn does not fit the table. The other functions do the same.
    fn alter_column(&mut self, random: &mut Rng) -> Option<String> {
        let alter = format!("ALTER TABLE {}", self.name);
        let is_free = |name: &&str| self.columns.iter().all(|column| column.name != *name);
        let free_name = random.choice(NAMES).filter(is_free);
        let protected_name = random.choice(["ssn", "email"]).filter(is_free);
        let index = random.usize(..self.columns.len().max(1));
        let column = self.columns.get(index).cloned();
        Some(match random.u8(..10) {
            0 | 1 => {
                let (kind, type_name, default) = random.choice([
                    (Kind::Text, "text".to_owned(), ""),
                    (Kind::Text, "text".to_owned(), "DEFAULT 'new'"),
                    (Kind::Number, "int".to_owned(), "DEFAULT 7"),
                    (Kind::Number, "int".to_owned(), "DEFAULT (random() * 100)::int"),
                    (Kind::Enum, format!("{}_mood", self.family), ""),
                ])?;
                self.columns.push(Column { name: free_name?.into(), kind, is_doubtful: self.is_unread_copy });
                format!("{alter} ADD {} {type_name} {default}", free_name?)
            }
            // A row is written under the protected name. Otherwise nothing might ever show that the column had it.
            2 => {
                self.columns.push(Column {
                    name: protected_name?.into(),
                    kind: Kind::Protected,
                    is_doubtful: false,
                });
                let id = self.new_id(random);
                let insert = self.insert(&self.name.clone(), id, random);
                format!(
                    "{alter} ADD {} text; {insert}; UPDATE {} SET code = code",
                    protected_name?, self.name
                )
            }
            3 | 4 => {
                let old_name = column?.name;
                self.columns[index].name = free_name?.into();
                self.columns[index].is_doubtful |= self.is_unread_copy;
                format!("{alter} RENAME {old_name} TO {}", free_name?)
            }
            5 => {
                let name = column?.name;
                self.columns.remove(index);
                format!("{alter} DROP {name}")
            }
            6 | 7 => {
                let Column { name, kind, .. } = column?;
                match kind {
                    Kind::Number => {
                        let type_name = random.choice(["int", "bigint"])?;
                        format!(
                            "{alter} ALTER {name} DROP DEFAULT, ALTER {name} TYPE {type_name} USING {name} + 1"
                        )
                    }
                    Kind::Text if random.bool() => format!("{alter} ALTER {name} TYPE varchar"),
                    Kind::Enum => format!("{alter} ALTER {name} SET STATISTICS 10"),
                    _ => format!("{alter} ALTER {name} TYPE text USING {name} || '+'"),
                }
            }
            8 => format!("ALTER TYPE {}_mood ADD VALUE 'v{}'", self.family.clone(), self.next_number()),
            _ => format!(
                "DO $$ BEGIN EXECUTE format('ALTER TYPE {0}_mood RENAME VALUE %L TO %L', enum_last(NULL::{0}_mood), 'r{1}'); END $$",
                self.family.clone(),
                self.next_number()
            ),
        })
    }

    fn alter_table(&mut self, random: &mut Rng, was_settled: bool) -> Option<String> {
        let name = self.name.clone();
        let is_plain = self.partitions.is_empty();
        Some(match random.u8(..6) {
            // VACUUM FULL erases the signs that a partition was truncated, if Outfall has not read them yet.
            0 if is_plain || was_settled => format!("VACUUM FULL {name}"),
            1 => format!("TRUNCATE {name}"),
            2 if name != "named" => {
                let prefix = name.split('_').next()?;
                self.name = format!("{prefix}_{}{}", if is_plain { "" } else { "parts" }, random.u8(..3));
                if self.name == name {
                    return None;
                }
                format!("ALTER TABLE {name} RENAME TO {}", self.name)
            }
            3 if is_plain => format!(
                "DO $$ BEGIN EXECUTE format('ALTER TABLE {name} DROP CONSTRAINT %I, ADD PRIMARY KEY ({})',
                (SELECT conname FROM pg_constraint WHERE conrelid = '{name}'::regclass AND contype = 'p')); END $$",
                random.choice(["id", "code", "code, id"])?
            ),
            4 if is_plain => format!("ALTER TABLE {name} REPLICA IDENTITY {}", random.choice(["FULL", "DEFAULT"])?),
            _ => return None,
        })
    }

    /// Replaces the table with a copy that lacks some of its rows.
    fn swap(&mut self) -> String {
        let name = self.name.clone();
        self.is_unread_copy = true;
        let copy = format!("copy_{}_{}", self.family.clone(), self.next_number());
        format!(
            "CREATE TABLE {copy} (LIKE {name} INCLUDING ALL); INSERT INTO {copy} SELECT * FROM {name} WHERE id % 3 <> 0;
            DROP TABLE {name}; ALTER TABLE {copy} RENAME TO {name}"
        )
    }

    fn alter_partitions(&mut self, random: &mut Rng) -> Option<String> {
        let name = self.name.clone();
        let new_number = self.next_number();
        let new = self.partition(new_number);
        let index = random.usize(..self.partitions.len());
        let old = self.partition(self.partitions[index]);
        Some(match random.u8(..5) {
            0 => {
                self.partitions.push(new_number);
                format!("CREATE TABLE {new} PARTITION OF {name} {}", bounds(new_number))
            }
            1 => {
                self.partitions.push(new_number);
                let insert = self.insert(&new, new_number * PARTITION_IDS, random);
                format!(
                    "CREATE TABLE {new} (LIKE {name}); {insert}; ALTER TABLE {name} ATTACH PARTITION {new} {}",
                    bounds(new_number)
                )
            }
            2 => format!("TRUNCATE {old}"),
            _ if self.partitions.len() == 1 => return None,
            choice => {
                self.partitions.remove(index);
                if choice == 3 {
                    format!("DROP TABLE {old}")
                } else {
                    format!("ALTER TABLE {name} DETACH PARTITION {old}")
                }
            }
        })
    }
}

fn bounds(partition: u32) -> String {
    format!("FOR VALUES FROM ({}) TO ({})", partition * PARTITION_IDS, (partition + 1) * PARTITION_IDS)
}
