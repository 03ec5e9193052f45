package webhook

import (
	"encoding/json"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	standardwebhooks "github.com/standard-webhooks/standard-webhooks/libraries/go"

	"github.com/postrider/postrider/internal/wire"
	"github.com/postrider/postrider/outbox"
)

// protocolHeader matches the names that sign, address or frame a request. Some
// servers read "_" as "-".
var protocolHeader = regexp.MustCompile(`(?i)^(host|connection|keep[-_]alive|te|trailer|transfer[-_]encoding|upgrade|expect|` +
	`http2[-_]settings|(content|webhook|svix|ce|proxy)[-_].*)$`)

// senderHeader matches the names by which a receiver tells who is asking, or for
// what. The sink's settings may set them, and a message may not.
var senderHeader = regexp.MustCompile(`(?i)^(authorization|cookie|forwarded|via|range|user[-_]agent|accept[-_]encoding|` +
	`if[-_].*|x[-_](forwarded[-_].*|real[-_]ip|(http[-_])?method.*|(original|rewrite)[-_]url))$`)

// header returns the headers of m's request. A header of the message that cannot
// travel under its own name, or whose spelling HTTP changes, is kept in ce-headers.
func (s *Sink) header(m outbox.Message) http.Header {
	header := s.config.Header.Clone()
	packed := maps.Clone(m.Headers)
	wire.HTTP.Encode(&m, func(name, value string) {
		// wire sets no header of the message that is named like one of the envelope.
		if !strings.HasPrefix(name, "ce-") && !strings.EqualFold(name, wire.ContentType) && name != wire.WatermillUUID {
			if protocolHeader.MatchString(name) || senderHeader.MatchString(name) || header.Values(name) != nil {
				return
			}
			if name == http.CanonicalHeaderKey(name) {
				delete(packed, name)
			}
		}
		header.Set(name, value)
	})
	if len(packed) > 0 {
		text, _ := json.Marshal(packed) // strings always encode
		header.Set("ce-headers", url.PathEscape(string(text)))
	}
	if header.Values("Idempotency-Key") == nil {
		// It is not sent. It lets net/http resend on finding that an idle connection had closed.
		header["Idempotency-Key"] = nil
	}
	s.sign(header, m)
	return header
}

func (s *Sink) sign(header http.Header, m outbox.Message) {
	// Full stops separate the parts that are signed, so the id must have none.
	id, now := strings.ReplaceAll(url.PathEscape(m.ID), ".", "%2E"), time.Now()
	header.Set(standardwebhooks.HeaderWebhookID, id)
	header.Set(standardwebhooks.HeaderWebhookTimestamp, strconv.FormatInt(now.Unix(), 10))
	signatures := make([]string, len(s.signers))
	for i, signer := range s.signers {
		signatures[i], _ = signer.Sign(id, now, m.Payload) // an HMAC cannot fail
	}
	if len(signatures) > 0 {
		header.Set(standardwebhooks.HeaderWebhookSignature, strings.Join(signatures, " "))
	}
}
