package main

import (
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/contracttest"
)

func TestASecondRunCorrectsADamagedReport(t *testing.T) {
	url := contracttest.NewPostgres(t, serverURL(t))
	var out strings.Builder
	require.NoError(t, run(t.Context(), url, &out))
	require.Equal(t, "events folded again: 3, rows corrected: 0\nteapot: 2 orders, 2400 cents\n", out.String())

	conn, err := pgx.Connect(t.Context(), url)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	_, err = conn.Exec(t.Context(), `UPDATE product_sales SET cents = 1`)
	require.NoError(t, err)

	out.Reset()
	require.NoError(t, run(t.Context(), url, &out))
	require.Equal(t, "events folded again: 6, rows corrected: 1\nteapot: 4 orders, 4800 cents\n", out.String())
}
