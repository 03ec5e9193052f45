package sqldb

import (
	"net"
	"net/url"
	"strings"

	"github.com/lib/pq"
)

// WithLocalSSLMode lets a URL with no sslmode reach a local server that has no
// TLS, as psql does. Across a network, lib/pq's default of "require" stays.
func WithLocalSSLMode(databaseURL string) string {
	config, err := pq.NewConfig(databaseURL)
	parsed, parseErr := url.Parse(databaseURL)
	if err != nil || parseErr != nil || parsed.Scheme == "" ||
		config.SSLMode != "" || config.SSLRootCert != "" || config.SSLNegotiation == pq.SSLNegotiationDirect || len(config.Multi) > 0 {
		return databaseURL
	}
	host := config.Host
	if config.Hostaddr.IsValid() {
		host = config.Hostaddr.String()
	}
	if !strings.EqualFold(host, "localhost") && !net.ParseIP(host).IsLoopback() {
		return databaseURL
	}
	parsed.RawQuery = strings.TrimPrefix(parsed.RawQuery+"&sslmode=prefer", "&")
	return parsed.String()
}
