package reporting_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/contracttest"
	"github.com/postrider/postrider/outbox/archive"
)

func TestBaselinesBringOldTicketsIntoTheReport(t *testing.T) {
	eachRig(t, func(t *testing.T, r *rig) {
		for _, row := range []string{
			`'closed', 'agent-1', '2020-01-01 10:00:00+00:00', '2020-01-03 10:00:00+00:00'`,
			`'closed', 'agent-1', '2020-01-01 10:00:00+00:00', '2020-01-01 11:00:00+00:00'`,
			`'open', '', '2020-01-02 10:00:00+00:00', NULL`,
			`'closed', 'agent-2', '2020-01-01 10:00:00+00:00', '2020-01-04 10:00:00+00:00'`,
		} {
			_, err := r.store.DB().Exec(`INSERT INTO tickets (status, assignee, opened_at, closed_at, tenant, requester, subject, priority, updated_at)
				VALUES (` + row + `, 'acme', 'requester-1', 'From before the outbox', 'low', '2020-01-05 10:00:00+00:00')`)
			require.NoError(t, err)
		}
		early := r.commands("acme", 4, "reopen")
		baselines := contracttest.Capture(t, r.store, func() error {
			_, err := r.tickets.Backfill(t.Context(), archive.BackfillConfig{})
			return err
		})
		rows, err := r.tickets.List(t.Context(), "acme", 0, 3)
		require.NoError(t, err)
		for i, m := range baselines {
			r.states[m.ID] = rows[i]
		}
		late := r.commands("acme", 3, "assign")

		r.deliver(late[0], early[1])
		r.requireReport()
		r.deliver(early[0], baselines[0], baselines[1], baselines[2], baselines[0])
		r.requireSettled(baselines[0], baselines[1], late[0], early[1])
	})
}
