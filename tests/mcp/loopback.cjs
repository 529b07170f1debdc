// Keeps the conformance suite's own servers on loopback. They would listen on every interface.
const server = require("net").Server.prototype;
const bind = server._listen2;

/** @type {(address: string | null, port: number, family: number, ...rest: unknown[]) => void} */
server._listen2 = function (address, port, family, ...rest) {
  return bind.call(this, address || "127.0.0.1", port, address ? family : 4, ...rest);
};
