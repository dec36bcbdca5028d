// A model's JSON files, as Python writes them.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace fp8check {

// The text with quotes around Python's NaN, Infinity and -Infinity, which are no JSON. Throws Error
// if it is nested more deeply than any model's file or table.
std::string strict_json(std::string_view text);

// Throws Error unless the text is an object.
nlohmann::json parse_model_json(std::string_view text);

// Null if there is none.
const nlohmann::json& member(const nlohmann::json& object, const std::string& key);

// The key under which a multimodal model's config has its language model. Empty if there is none.
std::string language_model_key(const nlohmann::json& config);

// What a config.json says of its quantization. Null if it says nothing.
const nlohmann::json& quantization_in(const nlohmann::json& config);

}  // namespace fp8check
