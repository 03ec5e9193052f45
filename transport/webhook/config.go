package webhook

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"
	"golang.org/x/net/http/httpguts"

	"github.com/postrider/postrider/internal/broker"
	"github.com/postrider/postrider/internal/setting"
)

// SinkConfig holds a sink's settings. The URL can give them too, after "#", where
// they are never sent: secret (several with commas between), bearer_token,
// concurrency, timeout, tls_ca, tls_cert, tls_key and tls_server_name.
type SinkConfig struct {
	// Secrets each sign every request; a rotation needs two. A secret is "whsec_"
	// and the base64 of at least 24 bytes. With none, requests are not signed.
	Secrets []string
	// Header is sent with every request. It cannot sign, address or frame one.
	Header http.Header
	// Concurrency bounds the requests of a batch that are in flight, 16 by default.
	Concurrency int
	// Timeout bounds one request, 15 s by default.
	Timeout time.Duration
	// Logger is slog.Default() by default.
	Logger *slog.Logger
}

const secretPrefix = "whsec_"

// NewSink returns a sink on an "http://" or "https://" URL. It does not connect.
func NewSink(endpoint string, config SinkConfig) (*Sink, error) {
	s := &Sink{config: config}
	if err := s.configure(endpoint); err != nil {
		return nil, fmt.Errorf("webhook: %w", err)
	}
	if len(s.signers) == 0 {
		cmp.Or(config.Logger, slog.Default()).Warn("the webhook's requests are not signed; add #secret=whsec_… to its URL", "host", s.endpoint.Host)
	}
	return s, nil
}

// settingList keeps a secret that lacks its name from being reported as an unknown name.
var settingList = regexp.MustCompile(`^([a-z_]{1,20}=[^&]*(&|$))*$`)

func (s *Sink) configure(text string) (err error) {
	text, list, _ := strings.Cut(strings.TrimSpace(text), "#")
	switch s.endpoint, err = url.Parse(text); {
	case err != nil: // it would repeat the URL
		return errors.New("the URL is malformed; percent-encode any special characters in its password")
	case s.endpoint.Scheme != "http" && s.endpoint.Scheme != "https" || s.endpoint.Hostname() == "":
		return errors.New("the URL must start with http:// or https://, and a host")
	case strings.Contains(text, secretPrefix):
		return errors.New(`the secret belongs after "#", as in #secret=whsec_…; anywhere else it would be sent`)
	case !settingList.MatchString(list):
		return errors.New(`what follows "#" in the URL must be settings, as in #secret=whsec_…&timeout=10s`)
	}
	// In base64, "+" is not a space.
	settings, err := broker.ParseURL(s.endpoint.Scheme+"://host?"+strings.ReplaceAll(list, "+", "%2B"), map[string]string{"http": "80", "https": "443"})
	if err != nil {
		return err
	}
	c := &s.config
	secrets := slices.Concat(c.Secrets, strings.FieldsFunc(settings.Text("secret"), func(r rune) bool { return r == ',' }))
	token := settings.Text("bearer_token")
	c.Concurrency = settings.Int("concurrency", c.Concurrency, 1, 1000)
	c.Timeout = cmp.Or(settings.Duration("timeout"), c.Timeout)
	tlsConfig := settings.TLS(s.endpoint.Scheme == "https")
	if tlsConfig != nil && s.endpoint.Scheme == "http" {
		settings.Refuse("TLS settings need an https:// URL")
	}
	err = errors.Join(settings.Err(), s.setSecrets(secrets), s.setHeader(token),
		setting.Default("Concurrency", &c.Concurrency, 16), setting.Default("Timeout", &c.Timeout, 15*time.Second))
	s.client = &http.Client{
		Timeout: c.Timeout,
		// A redirect would turn the POST into a GET, or hand a signed request to another host.
		CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
		Transport: &http.Transport{
			Proxy: http.ProxyFromEnvironment, TLSClientConfig: tlsConfig, TLSHandshakeTimeout: c.Timeout,
			MaxIdleConnsPerHost: c.Concurrency, IdleConnTimeout: time.Minute, DisableCompression: true,
			// HTTP/2 would otherwise go on using a connection that has gone silent.
			ForceAttemptHTTP2: true, HTTP2: &http.HTTP2Config{SendPingTimeout: c.Timeout, PingTimeout: c.Timeout},
		},
	}
	return err
}

func (s *Sink) setSecrets(secrets []string) error {
	for _, secret := range secrets {
		secret = strings.TrimSpace(secret)
		signer, err := standardwebhooks.NewWebhook(secret)
		if err != nil || len(strings.TrimRight(strings.TrimPrefix(secret, secretPrefix), "=")) < 32 {
			return errors.New(`a secret must be "whsec_" and the base64 of at least 24 bytes`)
		}
		s.signers = append(s.signers, signer)
	}
	return nil
}

func (s *Sink) setHeader(bearerToken string) error {
	header := http.Header{"User-Agent": {"Postrider"}}
	for name, values := range s.config.Header {
		header[http.CanonicalHeaderKey(name)] = slices.Clone(values)
	}
	if bearerToken != "" {
		header.Set("Authorization", "Bearer "+bearerToken)
	}
	s.config.Header = header
	for name, values := range header {
		if protocolHeader.MatchString(name) {
			return fmt.Errorf("the header %q is the sink's own to set", name)
		}
		if !httpguts.ValidHeaderFieldName(name) || !httpguts.ValidHeaderFieldValue(strings.Join(values, "")) {
			return fmt.Errorf("the header %q has a character that HTTP does not allow", name)
		}
	}
	return nil
}
