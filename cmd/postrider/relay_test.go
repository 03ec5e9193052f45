package main

import (
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/testdb"
	"github.com/postrider/postrider/outbox"
	"github.com/postrider/postrider/outbox/archive"
)

func TestMigrateAndItsPrintedSQL(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		db := newURL()
		r := run(t, "status", "--db", db)
		assert.Equal(t, cli.ExitFailed, r.status)
		assert.Contains(t, r.stderr, "migrat")
		assert.NoFileExists(t, strings.TrimPrefix(db, "sqlite:"))
		for range 2 {
			assert.Equal(t, "Schema postrider is at version 1.\n", succeed(t, "migrate", "--db", db))
		}
		_, err := testdb.Open(t, db).DB().Exec(succeed(t, "migrate", "--print", "--schema=other", "--db", db))
		require.NoError(t, err)
		succeed(t, "status", "--schema=other", "--db", db)
		assert.Empty(t, succeed(t, "migrate", "--print", "--from=1"))
	})
}

func TestAMistypedSQLitePathIsRefusedAndNotCreated(t *testing.T) {
	db, absent := testdb.SQLiteURL(t), filepath.Join(t.TempDir(), "absent.db")
	succeed(t, "migrate", "--db", db)
	for _, args := range [][]string{
		{"relay", "--to=stdout", "--db=sqlite:" + absent},
		{"relay", "--to=stdout", "--listen=127.0.0.1:0", "--db", db, "--also-db=sqlite:" + absent},
		{"status", "--db= SQLite://" + absent},
		{"import", "-", "--db=sqlite:" + absent},
	} {
		p := start(t, args...)
		assert.Equal(t, cli.ExitFailed, p.wait(), args)
		assert.Contains(t, p.stderr.String(), "there is no database at")
		require.NoFileExists(t, absent)
	}
}

func TestDrainToStdout(t *testing.T) {
	testdb.EachURL(t, func(t *testing.T, newURL func() string) {
		db := newURL()
		store := testdb.Open(t, db)
		testdb.Append(t, store, order("1"), event("a"), outbox.Raw{Type: "blob", Payload: []byte{0xff, 0}})
		t.Setenv("POSTRIDER_DB", db)
		for _, want := range [][]outbox.Message{testdb.ReadAll(t, store), nil} {
			p := start(t, "relay", "--to", "stdout", "--drain")
			require.Zero(t, p.wait())
			assert.Equal(t, want, p.sent())
		}
		route := decoded[admin.Status](t, "status").Routes[0]
		assert.Equal(t, "default", route.Name)
		assert.EqualValues(t, 2, route.Sent)
		assert.Equal(t, &admin.Lag{}, route.Lag)
	})
}

func TestRoutesFromOneFile(t *testing.T) {
	db := testdb.SQLiteURL(t)
	store := testdb.Open(t, db)
	testdb.Append(t, store, order("1"), event("order"))
	testdb.Append(t, store, outbox.Stream{Tenant: "zeta", Type: "User", ID: "1"}, event("user"))
	t.Setenv("DESTINATION", "stdout")
	t.Setenv("POSTRIDER_CONFIG", writeFile(t, "postrider.yaml", `
db: `+db+`
status: {max-age: 1h}
relay:
  routes:
    - {name: acme, to: stdout, tenants: [acme], topics: ["*=a.{tenant}.{topic}"]}
    - {name: users, to: "${DESTINATION}", stream-types: [User], topics: ["User=People.v1", "*=never"]}
    - {name: new, to: stdout, start-at-end: true}
`))
	drain := func(args ...string) (sent []string) {
		p := start(t, append([]string{"relay", "--drain"}, args...)...)
		require.Zero(t, p.wait())
		for _, m := range p.sent() {
			sent = append(sent, m.ID+" on "+m.Topic)
		}
		return sent
	}
	assert.ElementsMatch(t, []string{"order on a.acme.order", "user on People.v1"}, drain())
	testdb.Append(t, store, order("1"), event("later"))
	assert.Equal(t, []string{"later on order"}, drain("--name=new"))

	succeed(t, "route", "rewind", "acme", "0")
	assert.Equal(t, []string{"order on a.acme.order", "later on a.acme.order"}, drain())
	succeed(t, "route", "pause", "users")
	assert.Contains(t, run(t, "relay", "--drain").stderr, "route users: the route is paused")
	succeed(t, "route", "resume", "users")
	succeed(t, "route", "remove", "new", "--reason=retired")
	assert.Len(t, decoded[admin.Status](t, "status").Routes, 2)
	assert.Equal(t, "acme\nusers\n:4\n", succeed(t, "__complete", "route", "pause", ""))
	assert.Regexp(t, `route:new +destination +ok`, succeed(t, "doctor"))
}

func TestARouteSelectsWhatItsOperatorMeant(t *testing.T) {
	db := testdb.SQLiteURL(t)
	store := testdb.Open(t, db)
	testdb.Append(t, store, order("1"), event("a"))
	testdb.Append(t, store, outbox.Stream{Tenant: "zeta", Type: "user", ID: "1"}, event("b"))
	t.Setenv("CUSTOMER", "zeta")
	for name, c := range map[string]struct {
		flag string
		sent int
	}{"tenants": {"--tenants=*", 2}, "types": {"--stream-types=order, *", 2}, "variable": {"--tenants=${CUSTOMER}", 1}} {
		p := start(t, "relay", "--db", db, "--to=stdout", "--drain", "--name", name, c.flag)
		require.Zero(t, p.wait())
		assert.Len(t, p.sent(), c.sent, c.flag)
	}
	for _, text := range []string{"{to: stdout, tenants: []}", "{to: stdout, tenants: }", "{routes: [{name: a, to: stdout, tenants: }]}"} {
		r := run(t, "relay", "--db", db, "--drain", "--config", writeFile(t, "a.yaml", "relay: "+text))
		assert.Equal(t, cli.ExitUsage, r.status, text)
		assert.Contains(t, r.stderr, "tenants: the list is empty")
	}
}

func TestBadRelaySettingsAreNamed(t *testing.T) {
	t.Setenv("POSTRIDER_DB", testdb.SQLiteURL(t))
	succeed(t, "migrate")
	for args, want := range map[string]string{
		"":                                                        "give --to",
		"--to=ftp://u:hunter2@127.0.0.1":                          "route default: to: a sink is",
		"--to=${ABSENT}":                                          "the variable ABSENT is not set",
		"--to=stdout|--batch-size=-1":                             "batch-size is negative",
		"--to=stdout|--lease=1ms":                                 "lease must be at least 100ms",
		"--to=stdout|--topics=orders":                             `topics: "orders" is not of the form FROM=TO`,
		"--to=stdout|--topics=order.*=x":                          `FROM is a topic or * alone`,
		"--to=stdout|--topics=*={tennant}":                        "{tennant} in",
		"--to=stdout|--topics=a=b,a=c":                            `two rules for "a"`,
		"--to=stdout|--tenants=":                                  "tenants: the list is empty",
		"--to=stdout|--stream-types=${ABSENT}":                    "stream-types: the variable ABSENT is not set",
		"--routes=[{name: a, to: stdout}]|--tenants=":             "inside each route",
		"--to=stdout|--name=a b":                                  `"a b" must be`,
		"--to=stdout|--listen=nowhere":                            "listen",
		"--to=stdout|--archive-grants=[{token: hunter2}]":         "archive-grants needs listen",
		"--to=stdout|--db=mysql://u:hunter2@h":                    "the database URL must start with",
		"--routes=[{to: stdout}]":                                 "route 1: it has no name",
		"--routes=[{name: a, to: stdout}]|--name=b":               `none of the routes is named "b"`,
		"--routes=[{name: a, to: stdout}]|--tenants=b":            "inside each route",
		"--routes=[{name: a, to: stdout}, {name: a, to: stdout}]": "two routes are named a",
	} {
		r := run(t, strings.FieldsFunc("relay|--drain|"+args, func(r rune) bool { return r == '|' })...)
		assert.Equal(t, cli.ExitUsage, r.status, args)
		assert.Contains(t, r.stderr, want)
		assert.NotContains(t, r.stderr, "hunter2")
	}
}

func FuzzTopicMapping(f *testing.F) {
	f.Add("*=a.{tenant}{type}.b")
	f.Add("order={topic")
	f.Fuzz(func(t *testing.T, rule string) {
		if mapping, err := topicMapping([]string{rule}); err == nil {
			assert.NotContains(t, mapping(outbox.Message{Topic: "order"}), "{")
		}
	})
}

func TestAnOutageIsVisibleAndLeaksNoPassword(t *testing.T) {
	db := testdb.SQLiteURL(t)
	testdb.Append(t, testdb.Open(t, db), order("1"), event("a"))
	t.Setenv("POSTRIDER_DB", db)
	// Each connection is closed unanswered.
	server := httptest.NewUnstartedServer(nil)
	server.Config.ConnState = func(conn net.Conn, _ http.ConnState) { _ = conn.Close() }
	server.Start()
	defer server.Close()
	var routes []string
	for _, scheme := range []string{"postgres", "nats", "amqp", "redis", "kafka", "http"} {
		routes = append(routes, "{name: "+scheme+", to: '"+scheme+"://app:hunter2@"+server.Listener.Addr().String()+"'}")
	}
	t.Setenv("POSTRIDER_ROUTES", "["+strings.Join(routes, ",")+"]")

	p := start(t, "relay", "--listen=127.0.0.1:0", "--log-level=debug", "--publish-timeout=1s")
	p.until("every route to fail", func() bool { return strings.Count(run(t, "status").stdout, "cannot deliver") == len(routes) })
	_, metrics := p.get("/metrics")
	stored, _ := os.ReadFile(strings.TrimPrefix(db, "sqlite:") + "-wal")
	require.Contains(t, string(stored), "kafka")
	drain := run(t, "relay", "--drain", "--drain-timeout=100ms", "--name=http")
	doctor := run(t, "doctor", "--to", "amqp://app:hunter2@"+server.Listener.Addr().String())
	for _, text := range []string{p.untilReadyIs(http.StatusServiceUnavailable), p.stderr.String(), metrics, string(stored), drain.stderr, doctor.stdout,
		succeed(t, "status", "--json"), succeed(t, "trace", "a"), succeed(t, "relay", "--help")} {
		assert.NotContains(t, text, "hunter2")
	}
	assert.Contains(t, drain.stderr, "not drained within 100ms")
	assert.Equal(t, []int{cli.ExitFailed, cli.ExitUnhealthy}, []int{drain.status, doctor.status})
	succeed(t, "probe", p.url("/healthz"))
	assert.Equal(t, cli.ExitFailed, run(t, "probe", p.url("/readyz")).status)
}

func TestTheRelayServesTheArchive(t *testing.T) {
	db := testdb.SQLiteURL(t)
	testdb.Append(t, testdb.Open(t, db), order("1"), event("a"))
	t.Setenv("REPAIR_TOKEN", "0123456789abcdef")
	p := start(t, "relay", "--db", db, "--to=stdout", "--listen=127.0.0.1:0", `--archive-grants=[{token: "${REPAIR_TOKEN}", tenants: [acme], stream-types: ["*"]}]`)
	client, err := archive.NewClient(p.url("/archive"), archive.ClientConfig{Token: os.Getenv("REPAIR_TOKEN")})
	require.NoError(t, err)
	heads, err := client.Heads(t.Context(), outbox.Selection{}, outbox.Stream{})
	require.NoError(t, err)
	assert.Len(t, heads, 1)
}

func TestAlertRulesNameMetricsThatAreExported(t *testing.T) {
	db := testdb.SQLiteURL(t)
	plant(t, testdb.Open(t, db), "1")
	p := start(t, "relay", "--db", db, "--to=stdout", "--listen=127.0.0.1:0")
	var metrics string
	p.until("the messages to be counted", func() bool {
		_, metrics = p.get("/metrics")
		return regexp.MustCompile(`(?m)^messaging_client_sent_messages_total\{.*route="default"\} 5$`).MatchString(metrics)
	})
	assert.Contains(t, metrics, `postrider_dead_letters{database="test.db",owner="consumer:billing"} 1`)
	assert.Contains(t, metrics, `postrider_gaps{database="test.db",owner="consumer:billing"} 1`)
	assert.Contains(t, metrics, `postrider_state{database="test.db",owner="consumer:billing",state="stopped"} 1`)
	assert.NotContains(t, metrics, "acme", "no label may grow with the data")

	read := func(name string) string {
		text, err := os.ReadFile("../../docs/" + name)
		require.NoError(t, err)
		return string(text)
	}
	var file struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	require.NoError(t, yaml.Unmarshal([]byte(read("alerts.yaml")), &file))
	require.NotEmpty(t, file.Groups[0].Rules)
	name := regexp.MustCompile(`\b(?:postrider|messaging)_[a-z_]+`)
	for _, rule := range file.Groups[0].Rules {
		assert.Contains(t, read("runbook.md"), "## "+rule.Alert+"\n")
		require.Regexp(t, name, rule.Expr)
		for _, metric := range name.FindAllString(rule.Expr, -1) {
			assert.Contains(t, metrics, "\n"+metric+"{", rule.Alert)
		}
	}
}
