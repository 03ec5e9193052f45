package main

import (
	"context"
	"errors"
	"log/slog"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"unicode"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
)

// billing is a consumer that gives up on the event "poison" until it is fixed.
type billing struct {
	*consumer.Consumer
	fixed atomic.Bool
}

func newBilling(t *testing.T, store *outbox.Store) *billing {
	b := &billing{}
	var err error
	b.Consumer, err = consumer.New(store, consumer.Config{Name: "billing", Logger: slog.New(slog.DiscardHandler), Handlers: []consumer.Handler{
		consumer.HandleRaw("order.changed", func(_ context.Context, _ *consumer.Tx, m outbox.Message) error {
			if m.ID == "poison" && !b.fixed.Load() {
				return outbox.Permanent(errors.New("no price list for " + m.Headers["note"]))
			}
			return nil
		}),
	}})
	require.NoError(t, err)
	return b
}

// plant leaves a consumer with a dead letter, a message behind it, and a gap.
// The stream ids, a header, the payload and the error all hold text.
func plant(t *testing.T, store *outbox.Store, text string) *billing {
	return plantIn(t, store, store, text)
}

func plantIn(t *testing.T, log, home *outbox.Store, text string) *billing {
	poison := outbox.Raw{ID: "poison", Type: "order.changed", Payload: []byte(text + "\xff"), Headers: map[string]string{"note": text}}
	testdb.Append(t, log, order("p"+text), poison, event("behind"))
	testdb.Append(t, log, order("g"+text), event("first"), event("lost"), event("early"))
	b, messages := newBilling(t, home), testdb.ReadAll(t, log)
	require.Nil(t, b.Publish(t.Context(), append(messages[:3], messages[4])))
	return b
}

func TestFindAndFixAPoisonMessageAndAGap(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		logURL, homeURL := newURL(), newURL()
		b := plantIn(t, testdb.Open(t, logURL), testdb.Open(t, homeURL), "1")
		testdb.Background(t, func(ctx context.Context) error { return b.Run(ctx) })
		assert.Regexp(t, `billing +\w+ +unknown +unknown`, succeed(t, "status", "--db", homeURL))
		t.Setenv("POSTRIDER_CONFIG", writeFile(t, "a.toml", "db = '"+logURL+"'\nalso-db = ['"+homeURL+"']\noperator = 'ada'"))

		r := run(t, "status", "--check", "--max-age=0s")
		assert.Equal(t, cli.ExitUnhealthy, r.status)
		assert.Contains(t, r.stdout, "consumer:billing has dead letters: 1")
		assert.Contains(t, r.stdout, "consumer:billing has had a gap")

		cause := regexp.MustCompile(`(\S+) +consumer:billing +dead +order.changed +1 .* no price list for 1`).FindStringSubmatch(succeed(t, "held", "causes"))
		require.NotNil(t, cause)
		assert.Regexp(t, `poison +acme/order/p1 +1 +order.changed +dead`, succeed(t, "held", "list", "--cause", cause[1]))
		assert.Contains(t, run(t, "held", "list", "--limit=2").stderr, "Showing 2 of 3. For the next page, add --offset 2.")
		assert.Equal(t, "1\xff", succeed(t, "held", "show", "poison", "--payload"))
		assert.Regexp(t, `consumer:billing +held +\S+ +behind`, succeed(t, "trace", "behind"))
		b.fixed.Store(true)
		assert.Contains(t, succeed(t, "held", "retry", "--cause", cause[1], "--rate=10"), "1 message will be retried")
		require.NoError(t, b.WaitFor(t.Context(), order("p1"), 2))

		assert.Regexp(t, `billing +acme/order/g1 +2 `, succeed(t, "gaps", "list"))
		assert.Regexp(t, `(?s)lost .*consumer:billing +pending.*early .*consumer:billing +held +\S+ +gap.*Gaps:`, succeed(t, "trace", "acme/order/g1"))
		succeed(t, "gaps", "retry", "--consumer=billing")
		succeed(t, "gaps", "skip", "--consumer=billing", "--stream=acme/order/g1", "--reason=never sent")
		require.NoError(t, b.WaitFor(t.Context(), order("g1"), 3))

		status := decoded[admin.Status](t, "status").Consumers[0]
		assert.Equal(t, []int64{0, 0, 0}, []int64{status.Held, status.Gaps, status.Lag.Messages})
		assert.Regexp(t, `(?s)ada +skip-gap +billing acme/order/g1 +1 +never sent.*ada +retry-gaps.*ada +retry +cause=`, succeed(t, "actions"))
	})
}

func TestActionsRefuseToGuess(t *testing.T) {
	db := testdb.SQLiteURL(t)
	plant(t, testdb.Open(t, db), "1")
	t.Setenv("POSTRIDER_DB", db)
	for args, want := range map[string]int{
		"held retry":                 cli.ExitUsage,
		"held discard --all":         cli.ExitUsage,
		"held discard --reason=x":    cli.ExitUsage,
		"held list --state=ill":      cli.ExitUsage,
		"gaps skip --reason=x":       cli.ExitUsage,
		"route rewind default start": cli.ExitUsage,
		"grants king":                cli.ExitUsage,
		"doctor --role=king":         cli.ExitUsage,
		"held discard --reason=x --consumer=billing --stream=": cli.ExitUsage,
		"reconcile billing --fix --stream=":                    cli.ExitUsage,
		"held retry absent":                                    cli.ExitNotFound,
		"held retry behind":                                    cli.ExitNotFound,
		"held list --consumer=biling":                          cli.ExitNotFound,
		"held show first":                                      cli.ExitNotFound,
		"trace absent":                                         cli.ExitNotFound,
		"route pause billing":                                  cli.ExitNotFound,
		"status --only-db=absent":                              cli.ExitNotFound,
	} {
		assert.Equal(t, want, run(t, strings.Fields(args)...).status, args)
	}
	assert.Equal(t, "No operator has acted yet.\n", succeed(t, "actions"))
	assert.JSONEq(t, `{"count": 1}`, succeed(t, "held", "discard", "--all", "--reason=test data", "--json"))
}

func TestARebuildThatNoProcessTakesUpSaysSo(t *testing.T) {
	db := testdb.SQLiteURL(t)
	store := testdb.Open(t, db)
	plant(t, store, "1")
	// The consumer seems alive, as it does just after it has exited.
	_, err := sqldb.Of(store).Exec(t.Context(), `UPDATE postrider.revisions SET build_seen_at = {now} + 3600000000`)
	require.NoError(t, err)
	start(t, "rebuild", "start", "billing", "--db", db).untilLogged("Waiting for a process of billing")
}

func TestTerminalEscapesAreShownAsText(t *testing.T) {
	const text = "\x1b[2J\u009b31m\r\nforged\u202e<b>"
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		db := newURL()
		plant(t, testdb.Open(t, db), text)
		t.Setenv("POSTRIDER_DB", db)
		gap := order("g" + text).String()
		for _, args := range [][]string{
			{"held", "list"}, {"held", "causes"}, {"held", "show", "poison"}, {"gaps", "list"}, {"trace", "poison"}, {"trace", gap},
			{"tail", "--from=1", "--limit=5"}, {"gaps", "skip", "--consumer=billing", "--stream", gap, "--reason", text, "--operator", text},
			{"actions"}, {"trace", text},
		} {
			for _, form := range []string{"--json=false", "--json"} {
				r := run(t, append(args, form)...)
				shown := r.stdout + r.stderr
				assert.False(t, strings.ContainsFunc(shown, func(r rune) bool { return r != '\n' && !unicode.IsGraphic(r) }), "%q: %q", args, shown)
				assert.NotContains(t, shown, "\nforged")
				if form != "--json" {
					assert.Contains(t, shown, `\x1b[2J\u009b31m`, args)
				}
			}
		}
		assert.Equal(t, text, decoded[struct{ Held []admin.Held }](t, "held", "show", "poison").Held[0].Message.Headers["note"])
	})
}
