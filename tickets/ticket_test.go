package tickets_test

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/tickets"
)

func TestMain(m *testing.M) { testdb.Main(m) }

var morning = time.Date(2026, 3, 1, 9, 0, 0, 123456789, time.UTC)

var verbs = map[string]func(*tickets.Ticket, time.Time) error{
	"assign":   func(t *tickets.Ticket, now time.Time) error { return t.Assign("agent-1", now) },
	"reassign": func(t *tickets.Ticket, now time.Time) error { return t.Assign("agent-2", now) },
	"start":    (*tickets.Ticket).Start,
	"resolve":  (*tickets.Ticket).Resolve,
	"close":    (*tickets.Ticket).Close,
	"reopen":   (*tickets.Ticket).Reopen,
}

func ticketAfter(t *testing.T, history string) *tickets.Ticket {
	t.Helper()
	ticket, err := tickets.Open("acme", "requester-1", "The printer is on fire", tickets.High, morning)
	require.NoError(t, err)
	for verb := range strings.FieldsSeq(history) {
		require.NoError(t, verbs[verb](ticket, morning))
	}
	return ticket
}

func TestOnlyLegalTransitionsChangeATicket(t *testing.T) {
	for history, legal := range map[string][]string{
		"":                                  {"reassign"},
		"assign":                            {"reassign", "start"},
		"assign start":                      {"reassign", "resolve"},
		"assign start resolve":              {"close", "reopen"},
		"assign start resolve close":        {"reopen"},
		"assign start resolve close reopen": {"reassign", "start"},
	} {
		for _, verb := range []string{"reassign", "start", "resolve", "close", "reopen"} {
			ticket := ticketAfter(t, history)
			before := ticket.State()
			err := verbs[verb](ticket, morning.Add(time.Hour))
			if slices.Contains(legal, verb) {
				require.NoError(t, err, "%s after %q", verb, history)
				require.NotEqual(t, before, ticket.State())
				require.Equal(t, verb == "close", ticket.State().ClosedAt != nil)
			} else {
				require.ErrorIs(t, err, tickets.ErrTransition, "%s after %q", verb, history)
				require.Equal(t, before, ticket.State())
			}
		}
	}
}

func TestOpenNamesEveryBadField(t *testing.T) {
	_, err := tickets.Open(" ", "a\x00b", strings.Repeat("x", 256), "soon", morning)
	require.ErrorIs(t, err, tickets.ErrInvalid)
	for _, want := range []string{"tenant is empty", "requester must be one line", "subject has 256 bytes", "priority must be"} {
		require.ErrorContains(t, err, want)
	}
}
