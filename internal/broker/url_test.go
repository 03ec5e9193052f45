package broker_test

import (
	"net"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/testbroker"
)

func parse(text string) (*broker.URL, error) {
	u, err := broker.ParseURL(text, map[string]string{"x": "7"})
	if err != nil {
		return nil, err
	}
	u.TLS(false)
	u.Int("n", 1, 1, 5)
	u.Duration("age")
	return u, u.Err()
}

func TestParseURL(t *testing.T) {
	u, err := parse(" X://me:p%2Fw@d@one,two:8, [::1]:9/%2Fv?n=2&tls=TRUE\n")
	require.NoError(t, err)
	assert.Equal(t, []string{"one:7", "two:8", "[::1]:9"}, u.Hosts)
	assert.Equal(t, url.UserPassword("me", "p/w@d"), u.User)
	assert.Equal(t, "/v", u.Path)
	assert.Equal(t, 2, u.Int("n", 1, 1, 5))
	assert.NotNil(t, u.TLS(false))
}

func TestErrorsNameTheCauseAndNoPassword(t *testing.T) {
	for text, cause := range map[string]string{
		"y://me:secret@h":                    "must start with x://",
		"me:secret@h":                        "must start with x://",
		"x://me:secret@":                     "needs a host",
		"x://me:secret":                      "needs a host",
		"x://me:secret@h:99999":              "port",
		"x://me:secret%zz@h":                 "percent-encode",
		"x://me:1/secret@h":                  "percent-encode",
		"x://me:1?secret@h":                  "percent-encode",
		"x://me:1#secret@h":                  "percent-encode",
		"x://h?password=secret":              `unknown URL parameter "password"`,
		"x://h?n=secret":                     "n must be a whole number from 1 to 5",
		"x://h?n=1&n=2":                      "n needs exactly one value",
		"x://h?tls":                          "tls needs exactly one value",
		"x://h?tls=secret":                   "tls must be one of",
		"x://h?age=5":                        "age must be a duration",
		"x://h?tls_cert=c.pem":               "go together",
		"x://h?tls_ca=missing.pem":           "tls_ca: open missing.pem",
		"x://h?tls_ca=url.go":                "holds no PEM certificate",
		"x://h?tls=false&tls_server_name=h2": "contradicts",
	} {
		_, err := parse(text)
		require.ErrorContains(t, err, cause, text)
		assert.NotContains(t, err.Error(), "secret")
	}
}

func TestPEMFilesAsWindowsSavesThem(t *testing.T) {
	query := testbroker.SecureURL(t, testbroker.NATS).Query()
	for name := range query {
		text, err := os.ReadFile(query.Get(name))
		require.NoError(t, err)
		query.Set(name, filepath.Join(t.TempDir(), name))
		require.NoError(t, os.WriteFile(query.Get(name), []byte("\ufeff"+strings.ReplaceAll(string(text), "\n", "\r\n")), 0o600))
	}
	_, err := parse("x://h?" + query.Encode())
	assert.NoError(t, err)
}

func FuzzParseURL(f *testing.F) {
	f.Add("me:pw@a,[::1]:2/v?n=1")
	f.Add("@,?&=")
	f.Add("]0")
	f.Fuzz(func(t *testing.T, rest string) {
		if u, err := broker.ParseURL("x://"+rest, map[string]string{"x": "7"}); err == nil {
			require.NotEmpty(t, u.Hosts)
			for _, host := range u.Hosts {
				_, _, err := net.SplitHostPort(host)
				require.NoError(t, err)
			}
		}
	})
}
