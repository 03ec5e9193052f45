package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/testdb"
)

func TestMain(m *testing.M) { testdb.Main(m) }

func run(t *testing.T, args ...string) (status int, stdout, stderr string) {
	t.Helper()
	var out, errs strings.Builder
	status = cli.Run(t.Context(), newRoot(), args, &out, &errs)
	return status, out.String(), errs.String()
}

func TestDemoNeedsNothingAndLeavesNothing(t *testing.T) {
	dir := t.TempDir()
	t.Setenv("TMPDIR", dir)
	status, stdout, stderr := run(t, "demo", "--tickets", "30")
	require.Zero(t, status, stderr)
	require.Empty(t, stderr)
	require.Contains(t, stdout, `{"ticket_id":"30",`)
	require.Regexp(t, `duplicated and shuffled +[1-9]\d* +[1-9]\d* +[1-9]\d*`, stdout)
	require.Contains(t, stdout, "OK: the report matches all 30 tickets.")
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, left)
}

func TestDemoRepeatsOnOneDatabaseAndItsCheckCanFail(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		url := newURL()
		for _, total := range []string{"20", "40"} {
			status, stdout, stderr := run(t, "demo", "--db", url, "--tickets", "20")
			require.Zero(t, status, stderr)
			require.Contains(t, stdout, "matches all "+total+" tickets")
		}
		db := testdb.Open(t, url).DB()
		exec := func(statement string) {
			_, err := db.Exec(statement)
			require.NoError(t, err)
		}
		for _, c := range []struct{ damage, repair, want string }{
			{`UPDATE ticket_summaries SET subject = subject || '!' WHERE ticket_id = '7'`,
				`UPDATE ticket_summaries SET subject = rtrim(subject, '!')`, `ticket 7 \(the first of 1\)`},
			{`UPDATE ticket_summaries SET tenant = 'x' || tenant WHERE ticket_id = '8'`,
				`UPDATE ticket_summaries SET tenant = ltrim(tenant, 'x')`, `(?s)ticket 8 .*the report says nothing`},
			{`UPDATE tickets SET tenant = 'x' || tenant WHERE id = 9`,
				`UPDATE tickets SET tenant = ltrim(tenant, 'x')`, `(?s)ticket 9 .*the tickets say nothing`},
			{`UPDATE ticket_days SET closed = closed + 1`, `SELECT 1`, `, day 2`},
		} {
			exec(c.damage)
			status, stdout, stderr := run(t, "demo", "--db", url, "--tickets", "2")
			require.Equal(t, cli.ExitFailed, status, c.damage)
			require.NotContains(t, stdout, "OK")
			require.Regexp(t, c.want, stderr)
			exec(c.repair)
		}
	})
}

func TestBadSettingsStopTheStartAndShowNoSecret(t *testing.T) {
	const secret = "a-secret-of-20-bytes"
	db := testdb.SQLiteURL(t)
	for _, c := range []struct{ line, want string }{
		{"tickets", "no tokens"},
		{"reporting --outbox " + db, "no tokens"},
		{"tickets --tokens acme=short", "entry 1 must be"},
		{"tickets --tokens acme=" + secret + "," + secret, "entry 2 must be"},
		{"tickets --tokens acme=" + secret + ",globex=" + secret, "entry 2 repeats"},
		{"tickets --tokens acme=" + secret + " --archive-token short", "archive-token"},
		{"tickets --tokens acme=" + secret + " --archive-token " + secret, "also a tenant's token"},
		{"tickets --tokens acme=" + secret + " --listen=", "the address is empty"},
		{"reporting --tokens acme=" + secret, "no source of events"},
		{"reporting --tokens acme=" + secret + " --from pigeon://user:" + secret + "@loft", "from: a source is a URL"},
		{"reporting --tokens acme=" + secret + " --outbox " + db + " --archive http://127.0.0.1/archive", "--archive-token"},
		{"backfill --rate 0", "rate must be"},
		{"demo --tickets 0", "tickets must be"},
	} {
		status, _, stderr := run(t, append(strings.Fields(c.line), "--db", db)...)
		require.Contains(t, stderr, c.want, c.line)
		require.Equal(t, cli.ExitUsage, status, c.line)
		require.NotContains(t, stderr, secret)
	}
}

func TestServicesListenOnLoopbackByDefault(t *testing.T) {
	for _, cmd := range newRoot().Commands() {
		if flag := cmd.Flags().Lookup("listen"); flag != nil {
			require.Regexp(t, `^127\.0\.0\.1:\d+$`, flag.DefValue, cmd.Name())
		}
	}
}

func TestBackfillCommand(t *testing.T) {
	url := testdb.SQLiteURL(t)
	status, _, stderr := run(t, "demo", "--db", url, "--tickets", "2")
	require.Zero(t, status, stderr)
	_, err := testdb.Open(t, url).DB().Exec(`INSERT INTO tickets (tenant, requester, subject, priority, status, assignee, opened_at, closed_at, updated_at)
		SELECT tenant, requester, subject, priority, status, assignee, opened_at, closed_at, updated_at FROM tickets`)
	require.NoError(t, err)
	status, _, _ = run(t, "demo", "--db", url, "--tickets", "2")
	require.Equal(t, cli.ExitFailed, status, "the report cannot know rows that have no events")

	status, stdout, stderr := run(t, "backfill", "--db", url)
	require.Zero(t, status, stderr)
	require.Contains(t, stdout, "read 6 tickets and appended 2 baselines")
	status, _, stderr = run(t, "demo", "--db", url, "--tickets", "2")
	require.Zero(t, status, stderr)
}
