package archive_test

import (
	"context"
	"fmt"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

func TestMain(m *testing.M) { testdb.Main(m) }

func order(tenant string, id int) outbox.Stream {
	return outbox.Stream{Tenant: tenant, Type: "order", ID: strconv.Itoa(id)}
}

func note(text string) outbox.Raw {
	return outbox.Raw{Type: "noted", Payload: fmt.Appendf(nil, `{"text":%q}`, text), Headers: map[string]string{"about": text}}
}

func baseline(text string) outbox.Raw {
	return outbox.Raw{Type: "stated", Payload: note(text).Payload, Baseline: true}
}

func notes(n int) (events []outbox.Event) {
	for i := range n {
		events = append(events, note(strconv.Itoa(i+1)))
	}
	return events
}

func exec(t testing.TB, store *outbox.Store, statement string, args ...any) {
	t.Helper()
	_, err := sqldb.Of(store).Exec(t.Context(), statement, args...)
	require.NoError(t, err)
}

func column[T any](t testing.TB, store *outbox.Store, query string, args ...any) (values []T) {
	t.Helper()
	require.NoError(t, sqldb.Of(store).View(t.Context(), func(tx *sqldb.Tx) (err error) {
		values, err = tx.Column[T](query, args...)
		return err
	}))
	return values
}

func fetch(ctx context.Context, archive outbox.Archive, spans ...outbox.Span) (messages []outbox.Message, err error) {
	err = archive.Fetch(ctx, spans, func(batch []outbox.Message) error {
		messages = append(messages, batch...)
		return nil
	})
	return messages, err
}

func whole(stream outbox.Stream) outbox.Span { return outbox.Span{Stream: stream, From: 1} }

func versions(messages []outbox.Message) (found []int64) {
	for _, m := range messages {
		found = append(found, m.Version)
	}
	return found
}
