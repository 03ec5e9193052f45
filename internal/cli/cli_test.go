package cli_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/spf13/cobra"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	encoding "golang.org/x/text/encoding/unicode"

	"github.com/postrider/postrider/internal/cli"
)

type route struct {
	Name       string `json:"name"`
	StartAtEnd bool   `json:"start-at-end"`
}

type settings struct {
	DB      cli.Database
	To      string
	Size    int
	Lease   time.Duration
	Drain   bool
	Tenants []string
	Routes  []route
}

type result struct {
	settings
	status int
	stderr string
}

func run(t *testing.T, args ...string) (r result) {
	t.Helper()
	root := &cobra.Command{Use: "tool"}
	r.DB.AddFlags(root.PersistentFlags())
	serve := cli.Service(&cobra.Command{Use: "serve", RunE: func(*cobra.Command, []string) error { return nil }})
	serve.Flags().StringVar(&r.To, "to", "", "")
	serve.Flags().IntVar(&r.Size, "batch-size", 0, "")
	serve.Flags().DurationVar(&r.Lease, "lease", 0, "")
	serve.Flags().BoolVar(&r.Drain, "drain", false, "")
	serve.Flags().StringSliceVar(&r.Tenants, "tenant", nil, "")
	cli.List(serve.Flags(), &r.Routes, "routes", "")
	erase := &cobra.Command{Use: "erase", RunE: func(*cobra.Command, []string) error { return nil }}
	erase.Flags().StringSliceVar(&r.Tenants, "tenant", nil, "")
	group := &cobra.Command{Use: "group"}
	group.AddCommand(&cobra.Command{Use: "fail", RunE: func(*cobra.Command, []string) error {
		err := errors.New("dial " + r.DB.URL + ": \x1b[2Jrefused")
		slog.Error("failed", "error", err, "url", r.DB.URL)
		return err
	}})
	root.AddCommand(serve, erase, group)
	var stdout, stderr bytes.Buffer
	r.status = cli.Run(t.Context(), root, args, &stdout, &stderr)
	r.stderr = stderr.String()
	return r
}

func file(t *testing.T, name, text string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	return "--config=" + path
}

func TestEverySourceGivesTheSameSettings(t *testing.T) {
	want := result{DB: cli.Database{URL: "sqlite:a.db", Schema: "postrider"}, To: "stdout", Size: 2000000,
		Lease: 5 * time.Second, Drain: true, Tenants: []string{"Acme", "007"}, Routes: []route{{"Mail.v1", true}}}
	const routes = `[{name: Mail.v1, start-at-end: true}]`
	assert.Equal(t, want, run(t, "serve", "--db=sqlite:a.db", "--to=stdout", "--batch-size=2000000", "--lease=5s", "--drain",
		"--tenant=Acme,007", "--routes", routes))

	for name, text := range map[string]string{
		"a.yaml": "db: sqlite:a.db\nerase:\nserve:\n  to: stdout\n  batch-size: 2000000\n  lease: 5s\n  drain: true\n  tenant: [Acme, '007']\n  routes: " + routes,
		"a.YML":  "DB: sqlite:a.db\nto: stdout\nbatch_size: 2000000\nlease: 5s\ndrain: true\ntenant: Acme,007\nroutes:\n- Name: Mail.v1\n  start_at_end: true\n",
		"a.toml": "db = 'sqlite:a.db'\n[serve]\nto = 'stdout'\nbatch-size = 2000000\nlease = '5s'\ndrain = true\ntenant = ['Acme', '007']\n[[serve.routes]]\nname = 'Mail.v1'\nstart-at-end = true\n",
		"a.json": `{"db": "sqlite:a.db", "serve": {"to": "stdout", "batch-size": 2000000, "lease": "5s", "drain": true,` + "\n" +
			`"tenant": ["Acme", "007"], "routes": [{"name": "Mail.v1", "start-at-end": true}]}}`,
	} {
		utf16, err := encoding.UTF16(encoding.LittleEndian, encoding.UseBOM).NewEncoder().String(text)
		require.NoError(t, err)
		for _, saved := range []string{text, "\ufeff" + strings.ReplaceAll(text, "\n", "\r\n"), utf16} {
			assert.Equal(t, want, run(t, "serve", file(t, name, saved)), name)
		}
	}

	for name, value := range map[string]string{"DB": "sqlite:a.db", "TO": "stdout", "SERVE_BATCH_SIZE": "2000000", "LEASE": "5s",
		"DRAIN": "true", "TENANT": "Acme,007", "SERVE_ROUTES": routes} {
		t.Setenv("POSTRIDER_"+name, value)
	}
	assert.Equal(t, want, run(t, "serve"))
}

func TestAnEmptyFileSetsNothing(t *testing.T) {
	for _, name := range []string{"a.yaml", "a.toml", "a.json"} {
		for _, text := range []string{"", " \r\n", "\ufeff"} {
			assert.Equal(t, run(t, "serve"), run(t, "serve", file(t, name, text)), name)
		}
	}
}

// A filter that is unset selects everything.
func TestAListWithNoEntriesIsEmptyAndNotUnset(t *testing.T) {
	for _, text := range []string{"tenant: []", "tenant:", "tenant: {}", "serve: {tenant: {}}\nerase: {}"} {
		r := run(t, "serve", file(t, "a.yaml", text))
		assert.Empty(t, r.stderr)
		assert.Equal(t, []string{}, r.Tenants, text)
	}
}

func TestFlagBeatsVariableBeatsFile(t *testing.T) {
	config := file(t, "a.yaml", "to: short\nserve: {to: file}")
	assert.Equal(t, "file", run(t, "serve", config).To)
	t.Setenv("POSTRIDER_TO", "short variable")
	assert.Equal(t, "short variable", run(t, "serve", config).To)
	t.Setenv("POSTRIDER_SERVE_TO", "variable")
	assert.Equal(t, "variable", run(t, "serve", config).To)
	assert.Equal(t, "flag", run(t, "serve", config, "--to=flag").To)
}

func TestOneFileServesEveryCommandWithoutLeakingFilters(t *testing.T) {
	t.Setenv("POSTRIDER_CONFIG", strings.TrimPrefix(file(t, "a.yaml", "db: sqlite:a.db\ntenant: [acme]\nserve: {lease: 5s}"), "--config="))
	t.Setenv("POSTRIDER_TENANT", "acme")
	assert.Equal(t, result{DB: cli.Database{URL: "sqlite:a.db", Schema: "postrider"}}, run(t, "erase"))
}

func TestBadSettingsStopStartUpAndAreNamed(t *testing.T) {
	for text, want := range map[string]string{
		"serve: {leese: 5s}":                `unknown key "serve.leese"`,
		"erase: {lease: 5s}":                `unknown key "erase.lease"; did you mean lease or serve.lease?`,
		"sevre: {}":                         `unknown key "sevre"`,
		"tenant:\n- a\n- # b":               `the list "tenant" has an empty entry`,
		"hunter2":                           `it must hold keys with their values`,
		"to: a\n\n# caf\xe9\n":              `line 3: it is not UTF-8`,
		"serve: 5":                          `unknown key "serve"`,
		"help: true":                        `unknown key "help"`,
		"lease: 5":                          `lease: must be a duration like "30s"`,
		"lease: -5s":                        `lease: -5s is negative`,
		"batch-size: 1.5":                   `batch-size: must be an integer`,
		"batch-size: 1\nbatch_size: 2":      `"batch-size" is given twice`,
		"to: a\nTO: b":                      `"to" is given twice`,
		"serve.to: a\nserve: {to: b}":       `"serve.to" is given twice`,
		"routes: [{name: a, Name: b}]":      `"routes.0.name" is given twice`,
		"to: a\n---\nlease: 5s":             `several YAML documents`,
		"drain: perhaps":                    `drain: must be true or false`,
		"to: 007":                           `to: it takes text`,
		"to: [a, b]":                        `to: it takes one value`,
		"tenant: [007]":                     `tenant: '[0]' expected type 'string'`,
		"routes: [{name: a, begin: true}]":  `invalid keys: begin`,
		"routes: a":                         `routes: it takes a list`,
		"log-level: loud":                   `log-level: "loud" is not one of`,
		"db: a\n  b: [":                     `line 2`,
		"db: {url: postgres://u:hunter2@h}": `unknown key "db.url"`,
	} {
		r := run(t, "serve", file(t, "a.yaml", text))
		assert.Equal(t, cli.ExitUsage, r.status, text)
		assert.Contains(t, r.stderr, want)
		assert.NotContains(t, r.stderr, "hunter2")
	}
	assert.Contains(t, run(t, "serve", file(t, "a.toml", "db = 'a'\nto = stdout")).stderr, "a.toml: line 2")
	assert.Contains(t, run(t, "serve", file(t, "a.json", "{\n\"db\": \"a\",\n}")).stderr, "a.json: line 2")
	assert.Contains(t, run(t, "serve", file(t, "a.json", `{"to": "a", "to": "b"}`)).stderr, `duplicate object member name "to"`)
	assert.Contains(t, run(t, "serve", file(t, "a.json", "[]")).stderr, "it must hold keys with their values")
	assert.Contains(t, run(t, "serve", file(t, "a.ini", "")).stderr, "must end in .yaml")
	assert.Contains(t, run(t, "serve", "--config=absent.yaml").stderr, "absent.yaml: no such file")

	assert.Contains(t, run(t, "serve", "--lease=5").stderr, `--lease: must be a duration like "30s"`)
	assert.NotContains(t, run(t, "serve", "--routes=[{token: hunter2}]").stderr, "hunter2")

	t.Setenv("POSTRIDER_LEESE", "5s")
	assert.Contains(t, run(t, "serve").stderr, "variable=POSTRIDER_LEESE")
	t.Setenv("POSTRIDER_LEASE", "5")
	assert.Contains(t, run(t, "serve").stderr, `POSTRIDER_LEASE: must be a duration like "30s"`)
}

func TestExitStatuses(t *testing.T) {
	for args, want := range map[string]int{"--version": 0, "group": 0, "group fail": cli.ExitFailed, "group flail": cli.ExitUsage,
		"flail": cli.ExitUsage, "serve --flail": cli.ExitUsage, "serve --lease=5": cli.ExitUsage} {
		assert.Equal(t, want, run(t, strings.Fields(args)...).status, args)
	}
}

func TestErrorsAndLogsHidePasswordsAndEscapes(t *testing.T) {
	for _, url := range []string{"postgres://u:hunter2@h/db", "postgres://u:a@b/hunter2@h/db", "nats://hunter2@h", "postgres://h/db?sslpassword=hunter2&a=b"} {
		for _, args := range [][]string{{"group", "fail", "--db", url}, {"group", "fail", "--log-format=json", "--db", url}, {url}, {"serve", "--log-level", url}} {
			stderr := run(t, args...).stderr
			assert.Contains(t, stderr, "***")
			assert.NotContains(t, stderr, "hunter2")
			assert.NotContains(t, stderr, "\x1b")
		}
	}
}

func TestTableShowsEscapesAsText(t *testing.T) {
	var out bytes.Buffer
	table := cli.NewTable(&out, "ID", "ERROR")
	table.Row("a\tb\n", "\x1b[31m\u009b\u202e\xff é")
	table.Row(7, "")
	require.NoError(t, table.Flush())
	assert.Equal(t, "ID      ERROR\n"+`a\tb\n  \x1b[31m\u009b\u202e\xff é`+"\n7       -\n", out.String())
}

func FuzzOutputIsInert(f *testing.F) {
	f.Add("\x1b]0;title\a\u009b\x7f\u202e\U000e0001\xff\"\\")
	f.Fuzz(func(t *testing.T, text string) {
		var out bytes.Buffer
		require.NoError(t, cli.PrintJSON(&out, text))
		for _, r := range cli.Text(text) + strings.TrimSuffix(out.String(), "\n") {
			require.True(t, unicode.IsGraphic(r), "%U", r)
		}
		var decoded string
		require.NoError(t, json.Unmarshal(out.Bytes(), &decoded))
		require.Equal(t, string([]rune(text)), decoded)
	})
}
