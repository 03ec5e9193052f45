package main

import (
	"testing"

	"github.com/postrider/postrider/internal/testdb"
)

func TestMain(m *testing.M) { testdb.Main(m) }

// serverURL starts a throwaway PostgreSQL. In a module of your own, return the
// URL of a test server, or "" to use POSTRIDER_CONTRACT_POSTGRES.
func serverURL(t *testing.T) string { return testdb.PostgresURL(t) }
