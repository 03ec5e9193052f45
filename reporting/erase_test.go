package reporting_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/reporting"
	"github.com/postrider/postrider/tickets"
)

func TestAnErasedTicketLeavesBothSidesAndStaysAway(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m, kept := r.ticket("acme", "assign start resolve close"), r.ticket("acme", "")
		r.deliver(append(kept, m...)...)
		r.deliver(contracttest.Capture(t, r.store, func() error {
			_, err := r.tickets.Erase(t.Context(), "globex", 2)
			require.NoError(t, err)
			_, err = r.tickets.Erase(t.Context(), "acme", 1)
			return err
		})...)
		r.deliver(m...)

		rows, err := r.tickets.List(t.Context(), "acme", 0, 10)
		require.NoError(t, err)
		require.Equal(t, []tickets.State{r.states[kept[0].ID]}, rows)
		require.Equal(t, []string{"2"}, r.listed(""))
		_, err = r.Ticket(t.Context(), "acme", "1")
		require.ErrorIs(t, err, reporting.ErrNotFound)
		r.requireSettled(kept[0])
	})
}
