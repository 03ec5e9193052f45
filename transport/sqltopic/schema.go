// Package sqltopic carries messages through PostgreSQL tables, one for each
// topic, so that separate services need no broker. The tables are those of
// watermill-sql v3 with BYTEA payloads: its publisher writes them, and its
// subscriber reads them when given [Schema] and [Offsets].
//
// A source reads in batches, and loses nothing of what a [Sink] or any other
// publisher commits. No open transaction holds it up, and it stores no
// transaction id, so a dump and restore changes nothing. Rows are never
// deleted, but an erasure blanks those in the log's own database.
package sqltopic

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"regexp"
	"strings"

	watermillsql "github.com/ThreeDotsLabs/watermill-sql/v3/pkg/sql"
	"github.com/lib/pq"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
)

// wakeChannel is where a sink names the topics that it has written to.
const wakeChannel = "postrider_topics"

// PostgreSQL cuts a name at 63 bytes, of which "watermill_" takes 10.
var plainTopic = regexp.MustCompile(`^[A-Za-z0-9$:._-]{1,53}$`)

// WatermillTopic returns the name by which Watermill knows a topic. It is the
// topic itself, unless watermill-sql would refuse that or give it the table of
// something else; then it is a hash.
func WatermillTopic(topic string) string {
	if plainTopic.MatchString(topic) && !strings.HasPrefix(topic, "offsets_") {
		return topic
	}
	return hashOf(topic)
}

func hashOf(topic string) string { return fmt.Sprintf("sha256_%.16x", sha256.Sum256([]byte(topic))) }

func tableName(topic string) string { return `"watermill_` + WatermillTopic(topic) + `"` }

var punctuationEscaper = strings.NewReplacer(".", `\002E`, "$", `\0024`)

// table spells tableName so that sqldb.Rewrite finds nothing in it to translate.
func table(topic string) string { return "U&" + punctuationEscaper.Replace(tableName(topic)) }

// createOnce makes a CREATE TABLE IF NOT EXISTS safe to run from many sessions at
// once, and by a role that may not create tables, if the table is there.
func createOnce(quotedName, create string) watermillsql.Query {
	name := pq.QuoteLiteral(quotedName)
	return watermillsql.Query{Query: "DO " + pq.QuoteLiteral(`BEGIN IF to_regclass(`+name+`) IS NULL THEN
		PERFORM pg_advisory_xact_lock(hashtext('sqltopic'), hashtext(`+name+`)); `+create+`;
	END IF; END`)}
}

type schema struct {
	watermillsql.DefaultPostgreSQLSchema
}

// Schema returns the schema adapter for a watermill-sql publisher or subscriber.
func Schema() watermillsql.SchemaAdapter {
	return schema{watermillsql.DefaultPostgreSQLSchema{GenerateMessagesTableName: tableName}}
}

// SchemaInitializingQueries adds to Watermill's table an index by offset, and
// room for ids that are longer than a UUID.
func (schema) SchemaInitializingQueries(topic string) []watermillsql.Query {
	return []watermillsql.Query{createOnce(tableName(topic), `CREATE TABLE IF NOT EXISTS `+tableName(topic)+` (
		"offset"       bigserial UNIQUE,
		uuid           text NOT NULL,
		created_at     timestamp NOT NULL DEFAULT current_timestamp,
		payload        bytea,
		metadata       json,
		transaction_id xid8 NOT NULL,
		PRIMARY KEY (transaction_id, "offset"))`)}
}

type offsets struct {
	watermillsql.DefaultPostgreSQLOffsetsAdapter
}

// Offsets returns watermill-sql's offsets adapter, made safe for subscribers
// that start at the same moment.
func Offsets() watermillsql.OffsetsAdapter { return offsets{} }

func (o offsets) SchemaInitializingQueries(topic string) []watermillsql.Query {
	stock := o.DefaultPostgreSQLOffsetsAdapter.SchemaInitializingQueries(topic)
	return []watermillsql.Query{createOnce(o.MessagesOffsetsTable(topic), stock[0].Query)}
}

// create runs statements as they are: a topic's name must not be translated.
func create(ctx context.Context, db sqldb.DB, queries ...watermillsql.Query) error {
	ctx, cancel := context.WithTimeout(ctx, db.Timeout)
	defer cancel()
	return db.Update(ctx, func(tx *sqldb.Tx) error {
		for _, q := range queries {
			if _, err := tx.SQL.ExecContext(ctx, q.Query); err != nil {
				return err
			}
		}
		return nil
	})
}

func open(databaseURL string) (sqldb.DB, error) {
	store, err := connect.Open(databaseURL, outbox.Config{})
	if err != nil {
		return sqldb.DB{}, fmt.Errorf("sqltopic: %w", err)
	}
	if store.Dialect() != outbox.Postgres {
		return sqldb.DB{}, errors.Join(errors.New(`sqltopic: the URL must start with "postgres://"`), store.Close())
	}
	return sqldb.Of(store), nil
}
