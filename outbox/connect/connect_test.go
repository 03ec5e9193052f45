package connect

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/sqldb"
	"github.com/postrider/postrider/outbox"
)

func TestOnlyALocalServerGoesWithoutTLSUnasked(t *testing.T) {
	for url, added := range map[string]string{
		"postgres://u:p%40@localhost/d":                   "?sslmode=prefer",
		"postgres://127.0.0.1:5433/d?application_name=a":  "&sslmode=prefer",
		"postgres://[::1]:5432/d":                         "?sslmode=prefer",
		"postgres://localhost/d?sslmode=require":          "",
		"postgres://localhost/d?sslrootcert=ca.pem":       "",
		"postgres://localhost/d?hostaddr=192.0.2.1":       "",
		"postgres:///d?host=localhost,db.example.invalid": "",
		"postgres://db.example.invalid/d":                 "",
		"":                                                "",
	} {
		require.Equal(t, url+added, sqldb.WithLocalSSLMode(url))
	}
	t.Setenv("PGSSLMODE", "verify-full")
	require.Equal(t, "postgres://localhost/d", sqldb.WithLocalSSLMode("postgres://localhost/d"))
}

func TestMistakesInAURLAreNamed(t *testing.T) {
	dir := t.TempDir()
	for url, want := range map[string]string{
		"sqlite:" + filepath.Join(dir, "typo", "a.db"):      filepath.Join(dir, "typo"),
		"sqlite:" + filepath.Join(dir, "a.db?cache=shared"): "no options",
		"postgres://user:12/hunter2@localhost/d":            "percent-encode",
	} {
		_, err := Open(url, outbox.Config{})
		require.ErrorContains(t, err, want)
		require.NotContains(t, err.Error(), "hunter2")
	}
}
