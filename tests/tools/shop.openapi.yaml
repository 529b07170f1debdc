openapi: 3.0.3
info: {title: Shop, version: "1"}
servers:
  - url: https://shop.example/v1
paths:
  /orders/all:
    delete: {operationId: deleteAll}
  /orders/{id}.{format}:
    get: {operationId: exportOrder}
  /orders/{order.id}:
    parameters:
      - $ref: "#/components/parameters/Order"
    get:
      operationId: orders/get
      summary: Look an order up.
      parameters:
        - {name: fields, in: query, explode: false, schema: {type: array, items: {type: string}}}
        - {name: filter, in: query, style: deepObject, schema: {type: object}}
        - {name: limit, in: query, schema: {type: integer, default: 20, minimum: 0, exclusiveMinimum: true}}
        - {name: X-Locale, in: header, schema: {type: string, enum: [no, en]}}
        - {name: X-Api-Key, in: header, required: true, schema: {type: string}}
      responses:
        200: {description: The order}
    patch:
      operationId: updateOrder
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Order"}
    delete: {operationId: deleteOrder}
  /refunds:
    post:
      requestBody:
        required: true
        content:
          application/x-www-form-urlencoded:
            schema:
              type: object
              required: [amount]
              properties:
                amount: {type: integer}
                metadata: {type: object}
  /files:
    post:
      operationId: upload
      requestBody:
        content:
          multipart/form-data: {}
components:
  securitySchemes:
    key: {type: apiKey, in: header, name: X-Api-Key}
  parameters:
    Order: {name: order.id, in: path, required: true, schema: {type: string}}
  schemas:
    Order:
      type: object
      required: [id]
      properties:
        id: {type: string, readOnly: true}
        archived: {type: boolean, default: true}
        note: {type: string, nullable: true}
        parts: {type: array, items: {$ref: "#/components/schemas/Order"}}
