package console

import (
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"mime"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/postrider/postrider/admin"
	"github.com/postrider/postrider/outbox"
)

// shownBytes bounds the part of a payload that a page shows.
const shownBytes = 32 << 10

type messagePage struct {
	admin.Traced
	// Message is nil if only a consumer's record of it is left.
	Message *outbox.Message
	// Copy is the owner whose held copy Message is, if it is one.
	Copy   admin.Owner
	SHA256 [sha256.Size]byte
	// Text is the payload in the Form chosen of Forms. Cut is set if it is only the beginning.
	Forms      []string
	Form, Text string
	Cut        bool
}

// readMessage prefers the copy that the query's owner holds, which a broker may have damaged.
func readMessage(ctx context.Context, ops *admin.Admin, query url.Values) (*outbox.Message, admin.Owner, error) {
	if owner := admin.Owner(query.Get("owner")); owner != "" {
		if copies, err := ops.Show(ctx, owner, query.Get("id")); err == nil {
			return copies[0].Message, owner, nil
		} else if !errors.Is(err, admin.ErrNotFound) {
			return nil, "", err
		}
	}
	m, err := ops.Message(ctx, query.Get("id"))
	return &m, "", err
}

func loadMessage(ctx context.Context, ops *admin.Admin, query url.Values) (any, error) {
	trace, err := ops.TraceMessage(ctx, query.Get("id"))
	if err != nil {
		return nil, err
	}
	p := messagePage{Traced: trace.Messages[0]}
	if p.Message, p.Copy, err = readMessage(ctx, ops, query); errors.Is(err, admin.ErrNotFound) {
		return messagePage{Traced: p.Traced}, nil
	} else if err != nil {
		return nil, err
	}
	payload := p.Message.Payload
	p.SHA256, p.Cut = sha256.Sum256(payload), len(payload) > shownBytes
	var indented bytes.Buffer
	if utf8.Valid(payload) && !slices.Contains(payload, 0) {
		// Indenting costs the square of the depth, which the count of brackets bounds.
		shallow := bytes.Count(payload, []byte("["))+bytes.Count(payload, []byte("{")) <= 1000
		if !p.Cut && shallow && json.Indent(&indented, payload, "", "  ") == nil {
			p.Forms = append(p.Forms, "JSON")
		}
		p.Forms = append(p.Forms, "Text")
	}
	p.Forms = append(p.Forms, "Hex")
	shown := payload[:min(len(payload), shownBytes)]
	switch p.Form = p.Forms[max(slices.Index(p.Forms, query.Get("as")), 0)]; p.Form {
	case "JSON":
		p.Text = indented.String()
	case "Text":
		p.Text = strings.ToValidUTF8(string(shown), "") // the cut may split a character
	default:
		p.Text = hex.Dump(shown)
	}
	return p, nil
}

// download never uses the message's own content type, which a browser might run.
func download(ctx context.Context, ops *admin.Admin, query url.Values) (any, error) {
	m, _, err := readMessage(ctx, ops, query)
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/octet-stream")
		w.Header().Set("Content-Disposition", cmp.Or(mime.FormatMediaType("attachment", map[string]string{"filename": m.ID + ".bin"}), "attachment"))
		_, _ = w.Write(m.Payload)
	}), err
}
