package main

import (
	"context"
	"io"
	"net/http"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/cli"
	"github.com/postrider/postrider/internal/testdb"
)

func TestTheConsoleAlwaysHasAToken(t *testing.T) {
	db := testdb.SQLiteURL(t)
	testdb.Open(t, db)
	serve := func(args ...string) (address, printedToken string) {
		var stdout output
		testdb.Background(t, func(ctx context.Context) error {
			assert.Zero(t, cli.Run(ctx, newRoot(), append([]string{"console", "--db", db, "--listen", "127.0.0.1:0"}, args...), &stdout, io.Discard))
			return nil
		})
		testdb.WaitFor(t, "the link", func() bool { return stdout.String() != "" })
		link := regexp.MustCompile(`(http://127\.0\.0\.1:\d+/)(?:\?token=(\w+))?\n`).FindStringSubmatch(stdout.String())
		require.NotNil(t, link, stdout.String())
		return link[1], link[2]
	}
	status := func(method, address, token string) int {
		request, err := http.NewRequestWithContext(t.Context(), method, address, nil)
		require.NoError(t, err)
		request.Header.Set("Authorization", "Bearer "+token)
		response, err := http.DefaultClient.Do(request)
		require.NoError(t, err)
		defer response.Body.Close()
		return response.StatusCode
	}

	address, made := serve()
	assert.Equal(t, http.StatusUnauthorized, status(http.MethodGet, address, ""))
	assert.Equal(t, http.StatusOK, status(http.MethodGet, address, made))

	t.Setenv("POSTRIDER_CONSOLE_TOKEN", "short")
	address, printed := serve("--read-only")
	assert.Empty(t, printed)
	assert.Equal(t, http.StatusUnauthorized, status(http.MethodGet, address, made))
	assert.Equal(t, http.StatusOK, status(http.MethodGet, address, "short"))
	assert.Equal(t, http.StatusForbidden, status(http.MethodPost, address, "short"))

	r := run(t, "console", "--db", db, "--listen", ":0")
	assert.Equal(t, cli.ExitUsage, r.status)
	assert.Contains(t, r.stderr, "at least 16 characters")
}
