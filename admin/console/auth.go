package console

import (
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"
)

const sessionLength = 12 * time.Hour

// admit returns the request's actor. If there is none, it has answered the request.
func (c *console) admit(w http.ResponseWriter, r *http.Request, name string) (actor string) {
	var failure error
	if token := r.FormValue("token"); c.isToken(strings.TrimSpace(token)) {
		// With no Path, a browser keeps the cookie to the console's prefix.
		http.SetCookie(w, &http.Cookie{Name: cookieName(r), Value: c.session(time.Now().Add(sessionLength).Unix()), MaxAge: int(sessionLength.Seconds()),
			HttpOnly: true, SameSite: http.SameSiteLaxMode, Secure: r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https"})
		query := r.URL.Query()
		query.Del("token")
		redirect(w, name, query)
		return ""
	} else if token != "" {
		failure = errors.New("that is not this console's token")
	}
	if c.Authenticate != nil {
		if actor := c.Authenticate(r); actor != "" {
			return actor
		}
	}
	if c.Token == "" {
		http.Error(w, "sign in to the application first", http.StatusUnauthorized)
		return ""
	}
	scheme, token, _ := strings.Cut(r.Header.Get("Authorization"), " ")
	if strings.EqualFold(scheme, "Bearer") && c.isToken(token) || c.hasSession(r) {
		if host, _, err := net.SplitHostPort(r.RemoteAddr); err == nil {
			return c.TokenActor + " from " + host
		}
		return c.TokenActor
	}
	w.Header().Set("WWW-Authenticate", `Bearer realm="postrider"`)
	c.render(w, http.StatusUnauthorized, "sign-in", view{Title: "Sign in", Failure: failure})
	return ""
}

// isToken compares hashes, so that its time tells nothing of the token.
func (c *console) isToken(text string) bool {
	return c.Token != "" && sha256.Sum256([]byte(text)) == sha256.Sum256([]byte(c.Token))
}

// session is a cookie's value: its expiry, signed with the token. So any process
// with the token accepts it, and a new token ends all sessions.
func (c *console) session(expiry int64) string {
	mac := hmac.New(sha256.New, []byte(c.Token))
	fmt.Fprint(mac, "console session until ", expiry)
	return fmt.Sprintf("%d.%x", expiry, mac.Sum(nil))
}

func (c *console) hasSession(r *http.Request) bool {
	for _, cookie := range r.CookiesNamed(cookieName(r)) {
		text, _, _ := strings.Cut(cookie.Value, ".")
		expiry, _ := strconv.ParseInt(text, 10, 64)
		if time.Now().Unix() < expiry && hmac.Equal([]byte(cookie.Value), []byte(c.session(expiry))) {
			return true
		}
	}
	return false
}

// cookieName has the port, because browsers share a host's cookies among its ports.
func cookieName(r *http.Request) string {
	_, port, _ := net.SplitHostPort(r.Host)
	return "postrider_session" + port
}
