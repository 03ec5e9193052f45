package reporting_test

import (
	"testing"

	"github.com/stretchr/testify/require"
)

// With its Opened skipped, a ticket must not be folded onto an empty row.
func TestATicketOpensOnlyWithOpenedOrABaseline(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		m := r.ticket("acme", "assign start")
		r.deliver(m[1:]...)
		require.NoError(t, r.admin.SkipGap(t.Context(), "reporting", "acme/ticket/1", "it is lost"))
		require.NoError(t, r.Drain(t.Context()))
		r.requireReport()
		require.Equal(t, []string{"1.2 no_baseline", "1.3 behind"}, r.held())
	})
}
