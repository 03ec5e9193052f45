package main

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/testdb"
)

func TestTheTokenDecidesTheTenant(t *testing.T) {
	store := testdb.Open(t, testdb.SQLiteURL(t))
	web := server{tokens: []string{"acme=first-token-of-acme==", " acme = second-token-of-acme", "globex=only-token-of-globex"}}
	require.NoError(t, web.readTokens())
	routes := web.routes(store, func(tenant string) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, tenant) })
	})
	get := func(path, authorization string) *httptest.ResponseRecorder {
		request, response := httptest.NewRequest("GET", path, nil), httptest.NewRecorder()
		request.Header.Set("Authorization", authorization)
		routes.ServeHTTP(response, request)
		return response
	}
	for authorization, tenant := range map[string]string{
		"Bearer first-token-of-acme==": "acme", "bearer second-token-of-acme": "acme", "Bearer only-token-of-globex": "globex",
	} {
		require.Equal(t, tenant, get("/tickets", authorization).Body.String())
	}
	for _, authorization := range []string{"", "Bearer ", "Bearer acme", "Bearer first-token-of-acme", "Basic only-token-of-globex"} {
		require.Equal(t, http.StatusUnauthorized, get("/tickets", authorization).Code, authorization)
	}

	require.Equal(t, http.StatusOK, get("/readyz", "").Code)
	require.NoError(t, store.Close())
	require.Equal(t, http.StatusServiceUnavailable, get("/readyz", "").Code)
	require.Equal(t, http.StatusOK, get("/healthz", "").Code)
}
