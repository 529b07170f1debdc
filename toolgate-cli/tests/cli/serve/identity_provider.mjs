// The real `oidc-provider` on a free loopback port, with its own development pages for signing in.
//
// It prints its issuer, reads one line of JSON with `redirect_uri`, `secret` and `accounts`, and prints `ready`.
// It ends when its standard input does.
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { createInterface } from "node:readline";
import { once } from "node:events";
import { pathToFileURL } from "node:url";

const installed = createRequire(`${process.env.TOOLGATE_TEST_OIDC}/`).resolve("oidc-provider");
const { default: Provider } = await import(pathToFileURL(installed).href);
// It would write its notices among our lines.
console.info = console.warn = () => {};

/** @type {import("node:http").RequestListener} */
let handle = (_request, response) => response.writeHead(503).end();
const server = createServer((request, response) => handle(request, response)).listen(0, "127.0.0.1");
await once(server, "listening");
const issuer = `http://127.0.0.1:${server.address().port}`;
console.log(issuer);

const input = createInterface({ input: process.stdin }).on("close", () => process.exit());
/** @type {{redirect_uri: string, secret: string | null, accounts: Record<string, Record<string, unknown>>}} */
const { redirect_uri, secret, accounts } = JSON.parse((await once(input, "line"))[0]);

const credentials = secret ? { client_secret: secret } : { token_endpoint_auth_method: "none" };
const provider = new Provider(issuer, {
  clients: [{ client_id: "toolgate", redirect_uris: [redirect_uri], ...credentials }],
  pkce: { required: () => true },
  claims: { email: ["email", "email_verified"], groups: ["groups"], roles: ["roles"], company: ["company"] },
  findAccount: (_context, sub) => ({ accountId: sub, claims: () => ({ sub, ...accounts[sub] }) }),
});

// The ID token of the account `altered` is changed after it is signed.
provider.use(async (context, next) => {
  await next();
  const [header, payload, signature] = context.body?.id_token?.split(".") ?? [];
  const claims = payload && JSON.parse(Buffer.from(payload, "base64url").toString());
  if (claims?.sub === "altered") {
    const altered = Buffer.from(JSON.stringify({ ...claims, roles: ["toolgate-admin"] })).toString("base64url");
    context.body.id_token = [header, altered, signature].join(".");
  }
});
handle = provider.callback();
console.log("ready");
