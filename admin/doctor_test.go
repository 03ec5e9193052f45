package admin_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
)

// failures returns the doctor's failed checks by name.
func failures(t *testing.T, store *outbox.Store) map[string]admin.Finding {
	failed := map[string]admin.Finding{}
	for _, f := range must(must(admin.New(admin.Database{Store: store})).Doctor(t.Context())) {
		assert.Equal(t, f.Severity == admin.OK, f.Remedy == "", f)
		if f.Severity == admin.Failure {
			failed[f.Check] = f
		}
	}
	return failed
}

func TestDoctorFindsAMissingSchemaAndALogThatWentBackwards(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		store := must(connect.Open(newURL(), outbox.Config{}))
		assert.Equal(t, "run 'postrider migrate'", failures(t, store)["schema"].Remedy)
		require.NoError(t, store.Migrate(t.Context()))
		testdb.Append(t, store, order("1"), event("a", ""), event("b", ""))
		require.NoError(t, (&world{t: t, log: store}).drain(relay.Route{Name: "main", Sink: accept}))
		healthy := failures(t, store)
		delete(healthy, "durability") // the shared server runs without fsync
		assert.Empty(t, healthy)

		exec(t, store, `DELETE FROM postrider.messages WHERE id = 'b'`)
		assert.Contains(t, failures(t, store)["cursors"].Remedy, "postrider route rewind main")

		require.NoError(t, store.Close())
		assert.Contains(t, failures(t, store), "connection")
	})
}

func TestDoctorsRemediesWork(t *testing.T) {
	store := testdb.Open(t, testdb.OwnServer(t).URL("postgres"))
	testdb.Append(t, store, order("1"), event("a", ""), event("b", ""))
	require.Empty(t, failures(t, store))
	for _, damage := range []string{`ALTER SEQUENCE postrider.positions RESTART`, `ALTER SEQUENCE postrider.positions CACHE 20`} {
		exec(t, store, damage)
		exec(t, store, failures(t, store)["sequence"].Remedy)
		assert.Empty(t, failures(t, store))
	}
	exec(t, store, `ALTER TABLE postrider.held SET UNLOGGED`)
	assert.Contains(t, failures(t, store)["durability"].Detail, "unlogged")
	exec(t, store, `ALTER TABLE postrider.held SET LOGGED`)

	must(store.DB().Exec(`ALTER SYSTEM SET fsync = off`))
	must(store.DB().Exec(`SELECT pg_reload_conf()`))
	testdb.WaitFor(t, "the setting", func() bool { return len(failures(t, store)) > 0 })
	assert.Contains(t, failures(t, store)["durability"].Detail, "fsync is off")
}
