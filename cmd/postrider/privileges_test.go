package main

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/consumer"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/connect"
	"github.com/postrider/postrider/relay"
)

// secureServer starts a PostgreSQL on which every user but its own needs TLS and
// a password. It returns the path of the certificate to trust.
func secureServer(t *testing.T) (server *testdb.Server, authority string) {
	server = testdb.OwnServer(t)
	server.Stop()
	web := httptest.NewTLSServer(nil) // for its certificate, which names 127.0.0.1
	web.Close()
	key, err := x509.MarshalPKCS8PrivateKey(web.TLS.Certificates[0].PrivateKey)
	require.NoError(t, err)
	certificate := string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: web.Certificate().Raw}))
	for name, text := range map[string]string{
		"server.crt":           certificate,
		"server.key":           string(pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})),
		"postgresql.auto.conf": "ssl = on\n",
		"pg_hba.conf":          "host all postgres 127.0.0.1/32 trust\nhostssl all all 127.0.0.1/32 scram-sha-256\n",
	} {
		// The server insists that its own user owns the key.
		write := testdb.ServerCommand(server.Dir, "sh", "-c", `umask 077 && cat > "$0"`, filepath.Join(server.Data, name))
		write.Stdin = strings.NewReader(text)
		require.NoError(t, write.Run())
	}
	require.NoError(t, server.Start())
	return server, writeFile(t, "ca.pem", certificate)
}

func TestTheProductRunsUnderItsGrantsOverTLS(t *testing.T) {
	server, authority := secureServer(t)
	url := func(role admin.Role) string {
		return fmt.Sprintf("postgres://postrider_%s:hunter2@127.0.0.1:%d/postgres?sslmode=verify-full&sslrootcert=%s", role, server.Port, authority)
	}
	open := func(url string) *outbox.Store {
		store, err := connect.Open(url, outbox.Config{})
		require.NoError(t, err)
		t.Cleanup(func() { _ = store.Close() })
		return store
	}
	superuser := open(server.URL("postgres"))
	sudo := func(script string) {
		_, err := superuser.DB().Exec(script)
		require.NoError(t, err)
	}
	as := func(role admin.Role, args ...string) []string { return append(args, "--db", url(role)) }
	for _, role := range admin.Roles() {
		sudo(fmt.Sprintf("CREATE USER postrider_%s PASSWORD 'hunter2'", role))
	}
	sudo(succeed(t, "grants", "migrator"))
	succeed(t, as(admin.RoleMigrator, "migrate")...)
	sudo(`REVOKE ALL ON ALL FUNCTIONS IN SCHEMA postrider FROM PUBLIC`)
	sudo(succeed(t, "grants"))

	t.Run("connections are checked", func(t *testing.T) {
		good := url(admin.RoleViewer)
		for bad, want := range map[string]string{
			strings.Replace(good, "hunter2", "hunter22", 1):    "password authentication failed",
			strings.Replace(good, "verify-full", "disable", 1): "no pg_hba.conf entry",
			strings.Split(good, "&")[0]:                        "certificate",
		} {
			for _, args := range [][]string{{"status"}, {"relay", "--to=stdout", "--drain"}, {"doctor"}} {
				r := run(t, append(args, "--db", bad)...)
				assert.NotZero(t, r.status)
				assert.Contains(t, r.stdout+r.stderr, want)
				assert.NotContains(t, r.stdout+r.stderr, "hunter2")
			}
		}
	})

	t.Run("each role does its work", func(t *testing.T) {
		appender, relayStore := open(url(admin.RoleAppender)), open(url(admin.RoleRelay))
		p := start(t, as(admin.RoleRelay, "relay", "--to=stdout", "--listen=127.0.0.1:0")...)
		p.untilLogged("leading")
		testdb.Append(t, appender, order("1"), event("poison"), event("behind"))
		testdb.Append(t, appender, order("2"), event("lost"), event("early"))
		_, err := appender.DB().Exec(`SELECT postrider.append('acme', 'order', '3', NULL, 'order.noted', '', id => 'by-sql')`)
		require.NoError(t, err)
		p.untilSent("by-sql")

		c, err := consumer.New(open(url(admin.RoleConsumer)), consumer.Config{Name: "billing", Archive: relayStore, GapGrace: time.Millisecond, InboxRetention: time.Millisecond,
			Handlers: []consumer.Handler{consumer.Ignore("order.noted"), consumer.HandleRaw("order.changed", func(_ context.Context, _ *consumer.Tx, m outbox.Message) error {
				if m.ID == "poison" {
					return outbox.Permanent(os.ErrInvalid)
				}
				return nil
			})}})
		require.NoError(t, err)
		require.NoError(t, c.Migrate(t.Context()))
		stop := testdb.Background(t, func(ctx context.Context) error { return c.Run(ctx) })
		lossy, err := relay.New(relayStore, relay.Config{}, relay.Route{Name: "lossy", Sink: outbox.SinkFunc(func(ctx context.Context, batch []outbox.Message) []error {
			results := make([]error, len(batch))
			for i, m := range batch {
				if m.ID == "by-sql" {
					results[i] = outbox.Permanent(os.ErrInvalid)
				}
				if m.ID != "lost" {
					assert.Nil(t, c.Publish(ctx, batch[i:i+1]))
				}
			}
			return results
		})})
		require.NoError(t, err)
		require.ErrorIs(t, lossy.Drain(t.Context()), relay.ErrHeld)
		require.NoError(t, c.WaitFor(t.Context(), order("2"), 2), "the gap is repaired")

		for _, command := range []string{"status", "trace acme/order/1", "held list", "held causes", "held show poison", "gaps list", "actions", "tail --from=1 --limit=1"} {
			succeed(t, as(admin.RoleViewer, strings.Fields(command)...)...)
		}
		_, metrics := p.get("/metrics")
		assert.Contains(t, metrics, `postrider_dead_letters{database="postgres",owner="route:lossy"} 1`)

		succeed(t, as(admin.RoleOperator, "held", "discard", "--all", "--reason=test data")...)
		require.NoError(t, c.WaitFor(t.Context(), order("1"), 2))
		require.NoError(t, lossy.Drain(t.Context()))
		for _, command := range []string{"consumer pause billing", "consumer resume billing", "route rewind lossy 0", "route remove lossy --reason=done"} {
			succeed(t, as(admin.RoleOperator, strings.Fields(command)...)...)
		}
		stop()

		sudo(succeed(t, "grants", "pruner", "--user=postrider_relay"))
		pruning := start(t, as(admin.RoleRelay, "relay", "--to=stdout", "--retention-older-than=1ms", "--retention-delivery-only=order")...)
		pruning.untilLogged("msg=pruned messages=4")
		assert.Regexp(t, `PRUNED TO.*\npostgres +5 .* KiB +4 `, succeed(t, as(admin.RoleViewer, "status")...))
		late := as(admin.RoleRelay, "relay", "--to=stdout", "--drain", "--name=late")
		assert.Equal(t, cli.ExitFailed, start(t, late...).wait())
		assert.Zero(t, start(t, append(late, "--cross-pruned")...).wait())
		succeed(t, as(admin.RolePruner, "prune", "--older-than=1h")...)

		log, err := os.ReadFile(filepath.Join(server.Dir, "log"))
		require.NoError(t, err)
		assert.Empty(t, regexp.MustCompile(`permission denied.*`).FindAllString(string(log), -1), "not even in work that fails quietly")
	})

	t.Run("and no more", func(t *testing.T) {
		for role, statement := range map[admin.Role]string{
			admin.RoleAppender: `DELETE FROM postrider.messages`,
			admin.RoleRelay:    `UPDATE postrider.messages SET payload = ''`,
			admin.RoleConsumer: `SELECT FROM postrider.messages`,
			admin.RoleViewer:   `UPDATE postrider.routes SET paused = true`,
			admin.RoleOperator: `DELETE FROM postrider.actions`,
		} {
			_, err := open(url(role)).DB().Exec(statement)
			assert.ErrorContains(t, err, "permission denied", role)
		}
	})

	t.Run("the doctor knows the roles", func(t *testing.T) {
		for _, role := range admin.Roles() {
			succeed(t, as(role, "doctor", "--role", string(role))...)
		}
		sudo(`REVOKE DELETE ON postrider.held FROM postrider_relay`)
		r := run(t, as(admin.RoleRelay, "doctor", "--role=relay")...)
		assert.Equal(t, cli.ExitUnhealthy, r.status)
		assert.Contains(t, r.stdout, "lacks DELETE on held")
	})
}

func TestEveryTableIsInSomeRolesGrants(t *testing.T) {
	tables := regexp.MustCompile(`CREATE (?:TABLE|SEQUENCE) ("postrider"\.\w+)`).FindAllStringSubmatch(succeed(t, "migrate", "--print"), -1)
	require.NotEmpty(t, tables)
	for _, table := range tables {
		assert.Regexp(t, regexp.QuoteMeta(table[1])+`\b`, succeed(t, "grants"), "add it to admin/grants.go")
	}
}
