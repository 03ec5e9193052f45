package console_test

import (
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/admin/console"
	"github.com/postrider/postrider/internal/testdb"
)

func TestNewRefusesAConsoleThatAnyoneCouldUse(t *testing.T) {
	ops := must(admin.New(admin.Database{Store: testdb.Open(t, testdb.SQLiteURL(t))}))
	_, err := console.New(ops, console.Config{})
	assert.ErrorContains(t, err, "Config.Token or Config.Authenticate")
	_, err = console.New(ops, console.Config{Token: "two words"})
	assert.ErrorContains(t, err, "Config.Token must be")
	_, err = console.New(nil, console.Config{Token: token})
	assert.ErrorContains(t, err, "nil")
}

func TestEverythingNeedsTheToken(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.plant()
		v := w.operator(console.Config{})
		for _, wrong := range []string{"", "Bearer", "Bearer wrong", "Bearer " + token + "x", "Basic " + token, token} {
			v.header.Set("Authorization", wrong)
			for _, page := range []string{"", "dead", "message?id=d1", "payload?id=d1", "absent", "?token=", "?token=wrong"} {
				a := v.get(page)
				assert.Equal(t, http.StatusUnauthorized, a.status, "%q %s", wrong, page)
				assert.Contains(t, a.header.Get("WWW-Authenticate"), "Bearer")
				assert.NotRegexp(t, "billing|limit", a.body)
			}
			assert.Equal(t, http.StatusUnauthorized, v.post("dead", "discard", "why not", "dead=1").status)
		}
		assert.Empty(t, w.actions())
		v.header.Set("Authorization", "bearer "+token)
		assert.Equal(t, http.StatusOK, v.get("").status)
	})
}

func TestTheTokenIsExchangedForACookie(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		handler := must(console.New(w.ops, console.Config{Token: token, TokenActor: "on-call"}))
		v := visit(t, handler, "/ops/")
		a := v.get("gaps?consumer=billing&token=" + token)
		assert.Equal(t, http.StatusOK, a.status)
		assert.Equal(t, v.base+"gaps?consumer=billing", a.url.String())
		assert.Equal(t, http.StatusOK, v.post("", "pause", "", "owner=route:main").status)
		assert.Equal(t, []string{"on-call from 127.0.0.1: pause 0"}, w.actions())
		assert.Empty(t, v.client.Jar.Cookies(must(a.url.Parse("/shop/"))), "the rest of the application must not get the cookie")

		byForm := visit(t, handler, "/")
		assert.Contains(t, byForm.send(http.MethodPost, "dead", "token=wrong").text(), "not this console's token")
		assert.Contains(t, byForm.send(http.MethodPost, "dead", url.Values{"token": {token + "\n"}}.Encode()).text(), "No dead letters")
	})
}

func TestASessionEndsWithItsTimeOrItsToken(t *testing.T) {
	ops := must(admin.New(admin.Database{Store: testdb.Open(t, testdb.SQLiteURL(t))}))
	synctest.Test(t, func(t *testing.T) {
		send := func(token, page string, cookie *http.Cookie) *httptest.ResponseRecorder {
			response, request := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, "https://console.example/"+page, nil)
			request.AddCookie(cookie)
			must(console.New(ops, console.Config{Token: token})).ServeHTTP(response, request)
			return response
		}
		cookie := must(http.ParseSetCookie(send(token, "?token="+token, &http.Cookie{}).Header().Get("Set-Cookie")))
		assert.True(t, cookie.HttpOnly && cookie.Secure)
		assert.NotContains(t, cookie.Value, token)
		// An empty search redirects without reading the database.
		assert.Equal(t, http.StatusSeeOther, send(token, "search", cookie).Code)
		assert.Equal(t, http.StatusUnauthorized, send("another-token", "search", cookie).Code)
		assert.Equal(t, http.StatusUnauthorized, send(token, "search", &http.Cookie{Name: cookie.Name, Value: "9" + cookie.Value}).Code)
		time.Sleep(12 * time.Hour)
		assert.Equal(t, http.StatusUnauthorized, send(token, "search", cookie).Code)
	})
}

func TestTheApplicationsOwnAuthentication(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		v := visit(t, must(console.New(w.ops, console.Config{Authenticate: func(r *http.Request) string { return r.Header.Get("User") }})), "/")
		v.header.Set("Authorization", "Bearer ")
		assert.Equal(t, http.StatusUnauthorized, v.get("?token=").status, "no token is not an empty one")
		v.header.Set("User", "billing-team")
		assert.Contains(t, v.post("", "pause", "", "owner=consumer:billing").text(), "billing consumer paused")
		assert.NotContains(t, v.post("", "resume", "", "owner=consumer:billing").text(), "paused")
		assert.Equal(t, []string{"billing-team: pause 0", "billing-team: resume 0"}, w.actions())
	})
}

func TestCrossOriginWritesAreRefused(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		v := w.operator(console.Config{})
		v.get("?token=" + token)
		for _, v.header = range []http.Header{{"Sec-Fetch-Site": {"cross-site"}}, {"Sec-Fetch-Site": {"same-site"}}, {"Origin": {"http://other.example"}}} {
			assert.Equal(t, http.StatusForbidden, v.post("", "pause", "", "owner=route:main").status, v.header)
			assert.Equal(t, http.StatusOK, v.get("?do=pause&target=owner%3Droute:main").status, "a link may lead here, and does nothing")
		}
		assert.Empty(t, w.actions())
		v.header = http.Header{"Origin": {strings.TrimSuffix(v.base, "/")}}
		assert.Equal(t, http.StatusOK, v.post("", "pause", "", "owner=route:main").status)
		assert.Len(t, w.actions(), 1)
	})
}

func TestReadOnly(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.plant()
		v := w.operator(console.Config{ReadOnly: true})
		for link, a := range v.crawl(2) {
			assert.NotContains(t, a.body, `method="post"`, link)
		}
		a := v.post("dead", "retry", "", "dead=1")
		assert.Equal(t, http.StatusForbidden, a.status)
		assert.Contains(t, a.text(), "This console is read-only.")
		assert.Empty(t, w.actions())
	})
}

func TestAnyPrefix(t *testing.T) {
	eachWorld(t, func(t *testing.T, w *world) {
		w.plant()
		handler := must(console.New(w.ops, console.Config{Token: token}))
		mux := http.NewServeMux()
		mux.Handle("/a/b/", handler)
		mux.Handle("/dead/", http.StripPrefix("/dead/", handler))
		mux.Handle("/", http.StripPrefix("/stripped", handler))
		for _, prefix := range []string{"/a/b", "/dead", "/stripped"} {
			v := visit(t, mux, prefix)
			require.Equal(t, v.base+"/", v.get("?token="+token).url.String())
			v.base += "/"
			assert.Len(t, v.crawl(1), 14, "eleven pages and three files")
			assert.Equal(t, v.base+"gaps?consumer=billing", v.post("gaps?consumer=billing", "retry-gaps", "", "all=1").url.String())
		}
	})
}
