package reporting_test

import (
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
	"github.com/postrider/postrider/reporting"
	"github.com/postrider/postrider/tickets"
)

func TestContractWithTickets(t *testing.T) {
	needs := contracttest.Requirements{Consumer: "reporting", Topics: []string{reporting.StreamType}, Handlers: reporting.Handlers()}
	needs.Record(t, "testdata/requirements.json")
	// In a repository of its own, this service would keep a copy of the file.
	needs.Bind(t, contracttest.Samples(t, "../tickets/testdata/events.json"))
}

// captureSharedDays has two tenants, and tickets that count towards the same days.
func captureSharedDays(t *testing.T) []outbox.Message {
	store := contracttest.NewStore(t)
	repository := tickets.NewRepository(store)
	require.NoError(t, repository.Migrate(t.Context()))
	monday := time.Date(2026, time.March, 2, 9, 0, 0, 123456789, time.UTC)
	tuesday := monday.AddDate(0, 0, 1)
	return contracttest.Capture(t, store, func() error {
		for i, tenant := range []string{"acme", "acme", "globex"} {
			ticket, err := tickets.Open(tenant, "ann@example.com", "The printer is on fire", tickets.High, monday)
			require.NoError(t, err)
			if i < 2 {
				require.NoError(t, errors.Join(ticket.Assign("bob", monday), ticket.Start(monday), ticket.Resolve(tuesday), ticket.Close(tuesday)))
			}
			if i == 0 {
				require.NoError(t, ticket.Reopen(tuesday.AddDate(0, 0, 1)))
			}
			require.NoError(t, repository.Add(t.Context(), ticket))
		}
		_, err := store.DB().Exec(`INSERT INTO tickets (tenant, requester, subject, priority, status, opened_at, closed_at, updated_at)
			VALUES ('acme', 'cy', 'From before the outbox', 'low', 'closed', $1, $2, $2)`, monday, tuesday)
		require.NoError(t, err)
		_, err = repository.Backfill(t.Context(), archive.BackfillConfig{})
		return err
	})
}

// matrixWith is the matrix of the real consumer, with any further handlers.
func matrixWith(more ...consumer.Handler) contracttest.Matrix {
	return contracttest.Matrix{NewConsumer: func(_ context.Context, store *outbox.Store) (*consumer.Consumer, error) {
		config := reporting.Config()
		config.Handlers, config.Logger = append(config.Handlers, more...), slog.New(slog.DiscardHandler)
		return consumer.New(store, config)
	}}
}

func TestContractDeliveryMatrix(t *testing.T) {
	messages, matrix := captureSharedDays(t), matrixWith()
	contracttest.Bind(t, messages, reporting.Handlers()...)
	t.Run("sqlite", func(t *testing.T) { matrix.Run(t, messages) })
	t.Run("postgres", func(t *testing.T) {
		matrix.PostgresURL = testdb.PostgresURL(t)
		matrix.Run(t, messages)
	})
}

func TestContractAProjectionThatIsNotDeterministicIsNamed(t *testing.T) {
	type rating struct {
		Tenant string `db:"tenant" postrider:"tenant"`
		ID     string `db:"id" postrider:"stream"`
		Score  int64  `db:"score"`
	}
	messages := captureSharedDays(t)
	for cause, score := range map[string]func(tickets.Closed) int64{
		"a handler is not deterministic": func(tickets.Closed) int64 { return rand.Int64() },
		"a handler reads the clock":      func(e tickets.Closed) int64 { return int64(time.Since(e.At).Hours() / 24) },
	} {
		err := matrixWith(consumer.StreamTable[rating]("ratings", reporting.StreamType).Project(
			func(row *rating, _ outbox.Message, e tickets.Closed) error {
				row.Score = score(e)
				return nil
			})).Check(t, messages)
		require.ErrorContains(t, err, cause)
		require.ErrorContains(t, err, "ratings: ")
	}
}
