package broker

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// TLS reads the tls parameters, and returns nil for a plain connection. Any of
// them turns TLS on, as does a scheme that implies it.
func (u *URL) TLS(implied bool) *tls.Config {
	ca, cert, key, serverName := u.Text("tls_ca"), u.Text("tls_cert"), u.Text("tls_key"), u.Text("tls_server_name")
	implied = implied || cmp.Or(ca, cert, key, serverName) != ""
	if !u.Bool("tls", implied) {
		if implied {
			u.Refuse("tls=false contradicts the rest of the URL")
		}
		return nil
	}
	config := &tls.Config{ServerName: serverName}
	if ca != "" {
		config.RootCAs = x509.NewCertPool()
		if text, err := ReadText(ca); err != nil {
			u.Refuse("tls_ca: %w", err)
		} else if !config.RootCAs.AppendCertsFromPEM(text) {
			u.Refuse("tls_ca: %q holds no PEM certificate", ca)
		}
	}
	if (cert == "") != (key == "") {
		u.Refuse("tls_cert and tls_key go together")
	} else if cert != "" {
		// Reading at each handshake picks up a renewed certificate.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return loadPair(cert, key) }
		if _, err := loadPair(cert, key); err != nil {
			u.Refuse("%w", err)
		}
	}
	return config
}

func loadPair(certFile, keyFile string) (*tls.Certificate, error) {
	cert, certErr := ReadText(certFile)
	key, keyErr := ReadText(keyFile)
	pair, err := tls.X509KeyPair(cert, key)
	if err = cmp.Or(certErr, keyErr, err); err != nil {
		return nil, fmt.Errorf("tls_cert and tls_key: %w", err)
	}
	return &pair, nil
}

// ReadText reads a text file, with or without a byte order mark.
func ReadText(path string) ([]byte, error) {
	text, err := os.ReadFile(path)
	if err == nil {
		text, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), text)
	}
	return text, err
}
